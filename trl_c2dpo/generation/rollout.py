"""From a row to a scored sample: `encode`, `draw`, `score`. The filter, `pairs`, `evaluate` and the tracker share it.

For a plain prompt, training's tokens stop where a completion first changes them, which can be before the prompt's text
ends. The policy then writes that end itself, or something else. Either way, the reward reads what the policy saw and
wrote, with nothing repeated. In a conversation, a sample is parsed into a message.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..data.columns import Row
from ..data.conversion import PREPARED_COLUMNS
from ..data.messages import Text, as_text
from ..data.reasoning import in_standard_form
from ..data.skips import Unusable
from ..data.splitting import shared_length
from ..data.templates import TemplateOptions
from ..data.tokens import Encoder, Started, Tokens, template_options
from ..errors import InputError
from ..system.models import Model, ProcessingClass, text_tokenizer
from .parsing import SampleParser
from .sampling import Sample, continuation, decode, fit_prompts, sample

if TYPE_CHECKING:
    from ..rewards.reward import Reward
    from ..rewards.scores import Score

# A reward is not given these as columns.
_NOT_COLUMNS = frozenset({"prompt", "prompts", "completions", "rows", *PREPARED_COLUMNS})
_ANY_COMPLETION = "The"


@dataclass(frozen=True)
class Prompt:
    text: Text
    ids: list[int]  # what the policy continues
    unseen: str = ""  # the end of the rendered text, which `ids` stop short of
    options: TemplateOptions = field(default_factory=dict)


class Exchange(NamedTuple):
    """What a reward or a judge reads."""

    prompt: Text
    completion: Text


@dataclass(frozen=True)
class Rollout:
    sample: Sample  # a served model's has no ids
    exchange: Exchange
    length: int | None  # in tokens, without the end of sequence


def encode(
    processing_class: ProcessingClass, rows: Sequence[Row], positions: int, max_length: int | None = None
) -> list[Prompt]:
    """Each row's prompt as training gives it to the policy, fitted to `max_length` and the model's `positions`.

    A row has `prompt`, `prompt_ids` or both. Without ids, its `chosen` and `rejected` decide where they stop.
    """
    encoder = Encoder(processing_class)
    tokenized = iter(encoder.finish([_start(encoder, row) for row in rows if row.get("prompt")]))
    prompts = [
        _prompt(encoder, row, next(tokenized))
        if row.get("prompt")
        else Prompt(seen_text(encoder.tokenizer, row["prompt_ids"]), row["prompt_ids"])
        for row in rows
    ]
    fitted = fit_prompts([one.ids[-max_length:] if max_length else one.ids for one in prompts], positions)
    return [replace(one, ids=ids) for one, ids in zip(prompts, fitted, strict=True)]


def draw(
    model: Model,
    processing_class: ProcessingClass,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    generation_kwargs: Mapping[str, object] | None,
    description: str = "Sampling",
) -> list[Rollout]:
    tokenizer, ids = text_tokenizer(processing_class), [prompt.ids for prompt in prompts]
    samples = sample(model, tokenizer, ids, seeds, generation_kwargs, description=description)
    return read(processing_class, prompts, samples)


def read(processing_class: ProcessingClass, prompts: Sequence[Prompt], samples: Sequence[Sample]) -> list[Rollout]:
    """Pair each sample with the text that a reward reads for it. `draw` does this too; this is for stored samples."""
    parser = SampleParser(Encoder(processing_class))
    both = zip(prompts, samples, strict=True)
    return [Rollout(one, _exchange(parser, prompt, one), len(one.ids) - one.ended) for prompt, one in both]


def score(
    reward: "Reward",
    rows: Sequence[Row],
    rivals: Sequence[Sequence[Exchange]],
    processing_class: ProcessingClass | None,
    known: Sequence["Score | None"] = (),
) -> list[list["Score"]]:
    """Score the completions that each row compares, its `rivals`, with their prompt truncated alike.

    `known` has an earlier score of each row's first rival, or None. Equal rivals are scored once, so that rounding
    cannot break their tie. `processing_class` is the policy's, for a function that takes `completion_ids`.
    """
    rivals = [[Exchange(one.prompt, in_standard_form(one.completion)) for one in group] for group in rivals]
    distinct = [[one for i, one in enumerate(group) if one not in group[:i]] for group in rivals]
    owners = [i for i, group in enumerate(distinct) for _ in group]
    names = [name for name in (rows[0] if rows else ()) if name not in _NOT_COLUMNS]
    earlier = known or [None] * len(rows)
    completions = [one.completion for group in distinct for one in group]
    columns = {name: [rows[i].get(name) for i in owners] for name in names}
    if processing_class is not None and reward.function and "completion_ids" in reward.function.parameters:
        tokenizer = text_tokenizer(processing_class)
        columns["completion_ids"] = [tokenizer.encode(as_text(one), add_special_tokens=False) for one in completions]
    found = iter(
        reward.compare(
            [one.prompt for group in distinct for one in group],
            completions,
            groups=owners,
            rows=[rows[i].get("source_row", i) for i in owners],
            columns=columns,
            known=[None if n else earlier[i] for i, group in enumerate(distinct) for n in range(len(group))],
        )
    )
    scores = [[next(found) for _ in group] for group in distinct]
    return [[scores[i][distinct[i].index(one)] for one in group] for i, group in enumerate(rivals)]


def require_columns(reward: "Reward", names: Iterable[str], has_tokenizer: bool = True) -> None:
    """Raise now if `reward` is a function that rows with these columns cannot serve."""
    if reward.function and not has_tokenizer and "completion_ids" in reward.function.parameters:
        raise InputError("The reward function takes `completion_ids`, but a served model gives only text.")
    if reward.function:
        reward.function.require_columns([name for name in names if name not in _NOT_COLUMNS])


def with_one_prompt(first: Exchange, second: Exchange) -> tuple[Text, Text, Text]:
    """The prompt that two exchanges of one row share, and what follows it in each."""
    if first.prompt == second.prompt:
        return first.prompt, first.completion, second.completion
    end = shared_length(first.prompt, second.prompt)
    return first.prompt[:end], f"{first.prompt[end:]}{first.completion}", f"{second.prompt[end:]}{second.completion}"


def first_turn(exchange: Exchange) -> Exchange:
    """What a sample can be compared with. It ends where a tool or the user would answer."""
    prompt, completion = exchange
    if isinstance(completion, str):
        return exchange
    return Exchange(
        prompt, list(itertools.takewhile(lambda one: one["role"] == "assistant", completion)) or completion
    )


def seen_text(tokenizer: PreTrainedTokenizerBase, prompt_ids: list[int]) -> str:
    """The text of a prompt's tokens. A character that they only begin belongs to the completion."""
    return decode(tokenizer, prompt_ids).rstrip("\ufffd")


def _start(encoder: Encoder, row: Row) -> Started:
    """The prompt, with each completion that can move its boundary."""
    try:
        prompt, options = row["prompt"], template_options(row["prompt"], row)
        completions = [row[side] for side in ("chosen", "rejected") if row.get(side) is not None]
        if "prompt_ids" in row or encoder.is_chat([prompt], options):
            completions = []
        elif not completions and isinstance(prompt, str) and prompt.endswith(" "):
            completions = [_ANY_COMPLETION]  # most tokenizers join the space to the next word
        return encoder.start(prompt, completions, options)
    except Unusable as reason:
        where = f"row {row['source_row']}" if "source_row" in row else "a prompt"
        raise InputError(f"Cannot sample for {where}: {reason}. Mend it or leave it out.") from None


def _prompt(encoder: Encoder, row: Row, tokens: Tokens) -> Prompt:
    alone = tokens.prompt + tokens.replaced
    text, ids = row["prompt"], row.get("prompt_ids", tokens.prompt) or alone
    stops_short = ids != alone and ids == alone[: len(ids)]
    unseen = continuation(encoder.tokenizer, ids, alone[len(ids) :]) if stops_short else ""
    return Prompt(text, ids, unseen, template_options(text, row))


def _exchange(parser: SampleParser, prompt: Prompt, sample: Sample) -> Exchange:
    text, unseen, written, tokenizer = prompt.text, prompt.unseen, sample.text, parser.encoder.tokenizer
    if isinstance(text, list):  # the reward's template writes the unseen text
        return Exchange(text, [parser(prompt.ids, prompt.options, replace(sample, text=written.removeprefix(unseen)))])
    if written.startswith(unseen):
        return Exchange(text, written.removeprefix(unseen))
    seen = text.removesuffix(unseen) if text.endswith(unseen) else seen_text(tokenizer, prompt.ids)
    return Exchange(seen, written)
