"""One evaluation, from its config to its results. Every rank runs it, with one policy in memory at a time."""

import gc
from collections.abc import Mapping
from pathlib import Path

from .. import data
from ..data.columns import Row
from ..data.reasoning import without_reasoning
from ..errors import RunError
from ..generation import rollout
from ..generation.rollout import Exchange, Rollout, first_turn
from ..generation.sampling import Sample, seed_for
from ..generation.served import ServedModel
from ..rewards.scores import NO_SCORES
from ..system import loading, ranks
from ..system.cache import Cache
from ..system.chat_template import read_template
from ..system.models import ProcessingClass, text_tokenizer
from . import mt_bench
from .cached_models import GoldFunction, GoldModel, Policy, load_gold, positions_of
from .comparison import ModelComparison
from .config import EvaluationConfig
from .endpoint import Endpoint, Messages
from .evaluated_models import EvaluatedModel, models_to_evaluate
from .kl import kl_samples
from .prompts import read_prompts
from .results import Results
from .templates import read_judge_template


class Evaluator:
    """The constructor checks the inputs, so that a mistake shows before any sampling.

    Evaluations that are to be compared can be given the same `prompts`, and one `cache` folder.
    """

    def __init__(self, config: EvaluationConfig, prompts: list[Row] | None = None, cache: Path | None = None) -> None:
        self.config, cache = config, cache or config.output_dir / "cache"
        self.cache = Cache(cache / "models")
        self.template = read_judge_template(config.judge_template)
        self.chat_template = config.baseline_chat_template and read_template(config.baseline_chat_template)
        self.baseline = EvaluatedModel(config.baseline, "baseline")
        self.models = [EvaluatedModel(config.model, "model")]
        if not config.model_url:
            self.models = models_to_evaluate(config.model, config.checkpoints)
        for model, url in ((self.models[-1], config.model_url), (self.baseline, config.baseline_url)):
            if url and model.source:
                samples = Cache(cache / "served")
                model.served = ServedModel(url, model.source, f"--{model.role}_url", samples, config.model_concurrency)
        self.processing_class: ProcessingClass | None = None  # the model's, once it has loaded
        self.reference = config.kl_reference
        self.reference_positions = positions_of(self.reference, self._options(self.reference)) if self.reference else 0
        self.endpoint = None
        if config.judge_url and config.judge_model:
            answers = Cache(cache / "judge")
            self.endpoint = Endpoint(config.judge_url, config.judge_model, answers, config.judge_concurrency)
            ranks.on_main(self.endpoint.check)
        self.prompts = prompts or ranks.on_main(lambda: read_prompts(config))
        self.rows = [row for row in self.prompts for _ in range(config.num_samples)]
        self.questions: list[mt_bench.Question] = []
        if source := config.mt_bench:
            self.questions = ranks.on_main(lambda: mt_bench.read_questions(source, cache))
        self.gold = None
        if config.gold_reward_model:
            self.gold = load_gold(
                config.gold_reward_model, config.gold_reward_label, self.cache, loading.reward_options(config)
            )
            rollout.require_columns(self.gold.reward, self.prompts[0], has_tokenizer=not config.model_url)
        config.output_dir.mkdir(parents=True, exist_ok=True)

    def run(self) -> Results:
        if self.reference and self.reference != self.baseline.source:
            self._load(self.reference)  # Only to fail early on a wrong name: it is not needed until the end.
        # The final model goes first for the same reason.
        for model in [self.models[-1], self.baseline, *self.models[:-1]]:
            if model.source:
                self._sample(model, model.served or self._load(model.source, model is self.baseline))
        if self.reference and self.rows:
            self._measure_log_ratios(self._load(self.reference))
        if self.gold:
            gc.collect()
            self._score(self.gold)
        comparison = ModelComparison(
            self.config, self.baseline, self.rows, self.questions, self.endpoint, self.template
        )
        return ranks.on_main(lambda: comparison.run(self.models, self.gold.reward.identity() if self.gold else None))

    def _load(self, source: str, is_baseline: bool = True) -> Policy:
        gc.collect()  # Frees the previous model.
        return Policy(
            source, self.cache, self._options(source, is_baseline), self.chat_template if is_baseline else None
        )

    def _options(self, source: str, is_baseline: bool = True) -> loading.Options:
        config = self.config
        revision = config.baseline_revision if source == config.baseline else None
        return loading.inference_options(config, revision if is_baseline else config.model_revision)

    def _sample(self, model: EvaluatedModel, policy: Policy | ServedModel) -> None:
        config, is_baseline = self.config, model is self.baseline

        def draw(rows: list[Row], seeds: list[int], kwargs: Mapping[str, object]) -> list[Rollout]:
            if isinstance(policy, ServedModel):
                return ranks.on_main(lambda: policy.draw(rows, seeds, kwargs))
            return policy.draw(policy.encode(rows), seeds, kwargs)

        def complete(chats: list[Messages], turns: list[tuple[int, int]], temperature: float) -> list[str]:
            kwargs = {"temperature": temperature, "max_new_tokens": config.max_new_tokens or mt_bench.MAX_NEW_TOKENS}
            drawn = draw([{"prompt": x} for x in chats], [seed_for(config.seed, *turn) for turn in turns], kwargs)
            return [data.as_text(without_reasoning(one.exchange.completion)) for one in drawn]

        if model.role == "model" and isinstance(policy, Policy):
            self.processing_class = policy.processing_class
        if model.role != "checkpoint":
            model.mt_bench_answers = mt_bench.answer(self.questions, complete)
        if not self.rows:
            return
        if not self.baseline.source and not self.baseline.rollouts:
            self.baseline.rollouts = [_as_rollout(self.processing_class, row) for row in self.rows]
        # The baseline has its own seeds. With shared ones, similar models would tie far too often.
        seeds = [
            seed_for(config.seed, is_baseline, row["source_row"], i % config.num_samples)
            for i, row in enumerate(self.rows)
        ]
        if isinstance(policy, ServedModel):
            model.rollouts = draw(self.rows, seeds, config.generation_kwargs)
            return
        prompts = [prompt for prompt in policy.encode(self.prompts) for _ in range(config.num_samples)]
        model.rollouts = policy.draw(prompts, seeds, config.generation_kwargs)
        if self.reference and not is_baseline:
            ids = [prompt.ids for prompt in prompts], [one.sample.ids for one in model.rollouts]
            model.kl_samples = kl_samples(policy, *ids, seeds, config.generation_kwargs, self.reference_positions)

    def _measure_log_ratios(self, reference: Policy) -> None:
        for model in self.models:
            if model.kl_samples:
                model.log_ratios = model.kl_samples.log_ratios(reference)

    def _score(self, gold: GoldModel | GoldFunction) -> None:
        """Samples that are compared are scored together, so that the reward cuts their prompt at the same place."""
        models = [self.baseline, *self.models]
        groups = [[model.rollouts[i].exchange for model in models] for i in range(len(self.rows))]
        scores = gold.score(self.rows, groups, self.processing_class)
        if all(own[-1].given is None for own in scores):
            raise RunError(NO_SCORES)
        for place, model in enumerate(models):
            model.scores = [own[place] for own in scores]


def _as_rollout(processing_class: ProcessingClass | None, row: Row) -> Rollout:
    """The row's chosen completion, as if it had been sampled."""
    exchange = first_turn(Exchange(row["prompt"], row["chosen"]))
    text = data.as_text(exchange.completion)
    if processing_class is None:
        return Rollout(Sample([], text, ended=True), exchange, None)
    tokenizer = text_tokenizer(processing_class)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return Rollout(Sample([*ids, tokenizer.eos_token_id], text, ended=True), exchange, len(ids))
