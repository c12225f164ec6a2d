"""From the samples of every model to the results, on rank 0: judging, statistics and the records of each sample."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from .. import data
from ..data.columns import Row
from ..data.reasoning import without_reasoning
from ..estimates import by_prompt, mean_estimate
from ..generation.rollout import with_one_prompt
from ..report.samples import is_own_proxy
from ..rewards.scores import Cut, CutCounts, Score
from ..system.files import full_name
from . import mt_bench, outputs, win_rate
from .config import EvaluationConfig
from .endpoint import Endpoint
from .evaluated_models import EvaluatedModel
from .results import Measures, Results
from .trained_prompts import prompt_key, read_trained_prompts


@dataclass
class ModelComparison:
    config: EvaluationConfig
    baseline: EvaluatedModel
    rows: list[Row]  # one per sample
    questions: list[mt_bench.Question]
    endpoint: Endpoint | None
    template: str
    records: outputs.Records = field(default_factory=lambda: defaultdict(list))

    def run(self, models: list[EvaluatedModel], gold_identity: str | None) -> Results:
        """Compare each model with the baseline, and write the files. The last one is the final model."""
        config, baseline = self.config, self.baseline
        *checkpoints, final = [self._measure(model) for model in models]
        self._record_samples(baseline)
        results = Results(
            config,
            final,
            checkpoints,
            prompts=len(self.rows) // config.num_samples,
            baseline=baseline.name,
            reference=full_name(config.kl_reference),
            trained_prompts=sum(self.trained) // config.num_samples,
            gold_identity=gold_identity,
            is_own_proxy=is_own_proxy(Path(config.model).expanduser(), gold_identity, config.gold_reward_model),
            judge_url=self.endpoint.url if self.endpoint else None,
            baseline_gold_score=baseline.gold_score,
            baseline_completions=baseline.completion_stats,
            mt_bench=self._grade(models[-1]),
            baseline_mt_bench=self._grade(baseline),
        )
        outputs.save(config.output_dir, results.as_json(), self.records)
        return results

    def _measure(self, model: EvaluatedModel) -> Measures:
        samples = self.config.num_samples
        if verdicts := self._verdicts(model):
            self._record("verdicts.jsonl", model, verdicts)
        self._record_samples(model)
        scores = list(zip(model.scores, self.baseline.scores, strict=True))
        return Measures(
            model=model.name,
            step=model.step,
            win_rate=win_rate.tally(verdicts, samples) if verdicts else None,
            gold_reward=mean_estimate(by_prompt([Score(a.value - b.value).given for a, b in scores], samples)),
            gold_reward_cut=CutCounts.of([Cut.worst([a.cut, b.cut]) for a, b in scores]) if scores else None,
            kl=mean_estimate(by_prompt(model.log_ratios, samples)),
            gold_score=model.gold_score,
            completions=model.completion_stats,
        )

    def _verdicts(self, model: EvaluatedModel) -> list[win_rate.Verdict]:
        if not self.endpoint:
            return win_rate.by_reward(model.rewards, self.baseline.rewards)
        texts = []
        for own, other in zip(model.rollouts, self.baseline.rollouts, strict=True):
            shown = map(without_reasoning, with_one_prompt(own.exchange, other.exchange))
            prompt, a, b = (data.as_text(text).strip() for text in shown)
            texts.append((prompt, a, b))
        return win_rate.judge(self.endpoint, self.template, texts)

    def _grade(self, model: EvaluatedModel) -> mt_bench.Grades | None:
        if not (self.endpoint and model.mt_bench_answers):
            return None
        graded = mt_bench.grade(self.endpoint, self.questions, model.mt_bench_answers)
        self.records["mt_bench.jsonl"] += [{"role": model.role, **asdict(turn)} for turn in graded]
        return mt_bench.summarize(graded)

    @cached_property
    def trained(self) -> list[bool]:
        """For each sample, whether the model was trained on its prompt."""
        keys = read_trained_prompts(Path(self.config.model).expanduser())
        return [prompt_key(row) in keys for row in self.rows]

    def _record_samples(self, model: EvaluatedModel) -> None:
        records = [
            {"prompt": data.as_text(one.exchange.prompt), "reply": data.as_text(one.exchange.completion)}
            | {"ended": one.sample.ended, "length": one.length}
            | {"gold_score": score and score.given, "gold_cut": score and asdict(score.cut), "trained": trained}
            for one, score, trained in zip_longest(model.rollouts, model.scores, self.trained)
        ]
        self._record("samples.jsonl", model, records)

    def _record(self, name: str, model: EvaluatedModel, records: Sequence[Mapping[str, object]]) -> None:
        for i, (row, record) in enumerate(zip(self.rows, records, strict=True)):
            place = {"row": row["source_row"], "sample": i % self.config.num_samples}
            self.records[name].append({"role": model.role, "step": model.step, **place, **record})
