"""Scoring completions with a reward model or a function."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsFloat, TypeAlias, cast

import torch
from transformers import PreTrainedTokenizerBase

from ..data.fingerprint import content_fingerprint
from ..data.messages import Text
from ..errors import InputError, RunError, did_you_mean
from ..internals.shards import gathered_bytes, is_sharded
from ..system import loading, models
from ..system.batching import by_length, rope_switches
from ..system.fingerprint import hash_of
from ..system.models import Model
from ..system.progress import progress
from .functions import RewardFunction, import_function, names_function
from .inputs import Columns, RewardInput
from .scores import Cut, Score

RewardSpec: TypeAlias = str | os.PathLike[str] | Model | tuple[Model, PreTrainedTokenizerBase] | Callable[..., object]

WORKING_ROOM = 1.15  # times a model's weights, for the activations of a batch


class Reward:
    """Scores completions with a reward model or a function, on this process.

    Args:
        spec (`str`, `PathLike`, `PreTrainedModel`, `PeftModel`, `tuple` or `Callable`):
            The Hub id or folder of a sequence classifier, which is loaded now, on the CPU; a loaded one, alone or as
            `(model, tokenizer)`; or a plain or `async` function `f(prompts=..., completions=..., **columns)` that
            returns one number for each completion, itself or by its name, `"module:function"`.
        label (`str` or `int`, *optional*):
            The name or index of the output to use. Required for a model that has several.
    """

    def __init__(self, spec: RewardSpec, label: str | int | None = None) -> None:
        self.classifier: _Classifier | None = None
        self.function: RewardFunction | None = None
        if names_function(spec):
            spec = import_function(str(spec))
        if isinstance(spec, str | os.PathLike):
            spec = loading.load_classifier(spec)
        if isinstance(spec, torch.nn.Module):
            if not getattr(spec, "name_or_path", None):
                raise InputError("This reward model does not name its tokenizer. Pass `(model, tokenizer)`.")
            self.classifier = _Classifier(cast(Model, spec), loading.load_tokenizer(str(spec.name_or_path)), label)
        elif isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[0], torch.nn.Module):
            self.classifier = _Classifier(spec[0], spec[1], label)
        elif not callable(spec):
            raise InputError(f"A reward is a Hub id, a folder, a model, `(model, tokenizer)` or a function: {spec!r}.")
        elif label is not None:
            raise InputError(f"The label `{label}` names an output of a reward model, but this reward is a function.")
        else:
            self.function = RewardFunction(spec)

    def score(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rows: Sequence[int] | None = None,
        **columns: Sequence[object],
    ) -> list[float]:
        """Score each completion on its own.

        A model that is on the CPU moves to the accelerator for the length of the call, if there is one. Text beyond
        its length limit is cut. A reward that fails, or gives anything but finite numbers, raises `RunError`.

        Args:
            prompts (`Sequence[str | list[dict]]`):
                Strings or chat messages.
            completions (`Sequence[str | list[dict]]`):
                One for each prompt.
            rows (`Sequence[int]`, *optional*):
                The numbers by which errors name the completions. By default, their indices.
            **columns (`Sequence`):
                Other columns, with a value for each completion. A function gets those that it takes, and a model's
                chat template gets `tools` and `chat_template_kwargs`.

        Returns:
            `list[float]`: One score for each completion.
        """
        each = range(len(prompts))
        rows = each if rows is None else rows
        scores = self.compare(prompts, completions, each, rows, columns)
        return [_finite(one.given, row) for one, row in zip(scores, rows, strict=True)]

    def compare(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        groups: Sequence[int],
        rows: Sequence[int],
        columns: Columns,
        known: Sequence[Score | None] = (),
    ) -> list[Score]:
        """`score`, with what was cut. Completions with equal `groups` have their prompt truncated alike.

        As in TRL, a function may give None for a completion that it cannot judge.

        A completion's `known` score is reused if its prompt was truncated by as many tokens then as now.
        """
        if len(prompts) == 0:
            return []
        earlier = dict(enumerate(known))
        with _explaining_failure():
            inputs = self.classifier.input.encode(prompts, completions, groups, columns) if self.classifier else []
            cuts = [one.cut for one in inputs] or [Cut()] * len(prompts)
            values = {i: old.value for i, old in earlier.items() if old and old.cut.prompt == cuts[i].prompt}
            new = [i for i in range(len(prompts)) if i not in values]
            result: object = []
            if new and self.classifier:
                result = self.classifier([inputs[i].ids for i in new])
            elif new and self.function:
                result = self.function({**columns, "prompts": prompts, "completions": completions}, new)
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple):
            raise RunError(f"The reward must give a list with one number for each reply, not {result!r:.80}.")
        if len(scores) != len(new):
            raise RunError(f"The reward gave {len(scores)} scores for {len(new)} replies.")
        values |= {i: math.nan if x is None else _finite(x, rows[i]) for i, x in zip(new, scores, strict=True)}
        return [Score(values[i], cut) for i, cut in enumerate(cuts)]

    def require_memory(self, free: float) -> None:
        """Raise unless a model that waits on the CPU can move to the accelerator, where `free` bytes will be left."""
        needed = WORKING_ROOM * self.classifier.bytes_to_move if self.classifier else 0
        if needed > max(free, 0):
            raise InputError(
                f"The reward model needs about {needed / 1e9:.1f} GB on each GPU while it scores, and training leaves "
                f"{max(free, 0) / 1e9:.1f} GB. Use a smaller or a quantized reward model, a function that calls a "
                "served one, or more GPUs to shard the policy over."
            )

    def identity(self) -> str | None:
        """What tells whether two rewards are the same one: a model's fingerprint, or a function's full name."""
        return self.function.name if self.function else self.fingerprint()

    def fingerprint(self) -> str | None:
        """A hash of a reward model's content, whatever its path and the libraries' versions. None for a function."""
        if not (scorer := self.classifier):
            return None
        content = content_fingerprint(scorer.model, scorer.input.tokenizer)
        return hash_of([content, scorer.input.limit, scorer.output, scorer.gives_log_odds])


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"The reward failed: {type(error).__name__}: {error}") from error


def _finite(score: object, row: int) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(score, SupportsFloat) and math.isfinite(score):
            return float(score)
    raise RunError(f"The reward gave {score!r:.80} for row {row}. Each score must be a finite number.")


class _Classifier:
    """A sequence classifier that scores the token rows of its `input`."""

    def __init__(self, model: Model, tokenizer: PreTrainedTokenizerBase, label: str | int | None) -> None:
        if not hasattr(model, "config") or model.can_generate():
            raise InputError(f"A reward model must be a sequence classifier, not a `{type(model).__name__}`.")
        if is_sharded(model):
            raise InputError(
                "ZeRO-3 partitioned this reward model as it was loaded. Pass its Hub id or folder instead."
            )
        self.model = model
        self.input = RewardInput(tokenizer, models.position_limit(model.config))
        self.labels = {int(index): name for index, name in (model.config.id2label or {}).items()}
        self.output = _output_index(self.labels, label)

    @property
    def gives_log_odds(self) -> bool:
        return len(self.labels) > 1 and self.model.config.problem_type not in (
            "regression",
            "multi_label_classification",
        )

    def __call__(self, rows: list[list[int]]) -> list[float]:
        scores = [math.nan] * len(rows)
        with (
            self._on_device(),
            self._pad_id(rows) as pad_id,
            models.inference(self.model),
            torch.autocast(self.model.device.type, enabled=False),
            progress("Scoring", len(rows)) as bar,
        ):
            options = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
            tokens, switches = models.tokens_per_forward(self.model), rope_switches(self.model.config)
            for group in by_length([len(row) for row in rows], tokens, switches):
                batch = self.input.collate([rows[i] for i in group], pad_id)
                output = self.model(**{name: value.to(self.model.device) for name, value in batch.items()}, **options)
                for i, score in zip(group, self._reward(output.logits.float()).tolist(), strict=True):
                    scores[i] = score
                bar.update(len(group))
        return scores

    def _reward(self, logits: torch.Tensor) -> torch.Tensor:
        """The output itself, or its log-odds if the outputs are softmax classes, where one logit means nothing."""
        if not self.gives_log_odds:
            return logits[:, self.output]
        others = [i for i in range(logits.shape[1]) if i != self.output]
        return logits[:, self.output] - logits[:, others].logsumexp(-1)

    @property
    def bytes_to_move(self) -> int:
        """0 if the model scores where it is."""
        stays = models.device().type == "cpu" or self.model.device.type != "cpu" or not models.is_movable(self.model)
        return 0 if stays else gathered_bytes(self.model)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if not self.bytes_to_move:
            yield
            return
        try:
            self.model.to(models.device())
            yield
        finally:
            self.model.to("cpu")
            torch.accelerator.empty_cache()

    @contextlib.contextmanager
    def _pad_id(self, rows: list[list[int]]) -> Iterator[int]:
        """The id to pad with. A decoder's head reads the last token that is not its config's pad id.

        Without one it reads the very last token and refuses batches, so it gets one that ends no row, for the block.
        """
        config = self.model.config.get_text_config()
        own = config.pad_token_id
        if own is not None and 0 <= own < config.vocab_size:
            yield own
            return
        config.pad_token_id = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        try:
            yield config.pad_token_id
        finally:
            config.pad_token_id = own


def _output_index(names: dict[int, str], label: str | int | None) -> int:
    listed = ", ".join(names.values())
    if label is None:
        if len(names) > 1:
            raise InputError(f"The reward model has {len(names)} outputs ({listed}). Name the label to use as reward.")
        return 0
    indices = {str(index): index for index in names} | {name: index for index, name in names.items()}
    if str(label) not in indices:
        raise InputError(f"The reward model has no label `{label}`, only {listed}.{did_you_mean(str(label), indices)}")
    return indices[str(label)]
