"""Signs that a model's replies have gone wrong, whatever a judge makes of them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

WINDOW = 12  # characters; prose repeats few stretches this long
RISE = 0.1  # in the share of replies
MOST = 0.5
LENGTH_FACTOR = 2
UNSCORED = "unscored"
FEWEST_PROMPTS = 8  # with fewer, equal replies say little


@dataclass(frozen=True)
class Reply:
    row: int  # the same for samples of one prompt
    prompt: str
    text: str
    ended: bool
    length: int | None = None  # in tokens
    score: float | None = None


class Flag(NamedTuple):
    name: str  # a word or two, for a table
    text: str


def is_looping(text: str) -> bool:
    """Whether most of the text, or of its end, repeats itself. It reads characters, so it suits any language."""

    def repeats(part: str) -> bool:
        windows = [part[i : i + WINDOW] for i in range(len(part) - WINDOW + 1)]
        return len(set(windows)) < len(windows) / 2

    return repeats(text) or repeats(text[-200:]) or re.search(r"(\n[ \t\r]*){10}", text) is not None


SYMPTOMS: dict[str, tuple[Callable[[Reply], bool], str]] = {
    "repetition": (lambda reply: is_looping(reply.text), "repeat themselves"),
    "never end": (lambda reply: not reply.ended, "never end: they reach the length limit"),
    "blank": (lambda reply: not reply.text.strip(), "are blank"),
    UNSCORED: (lambda reply: reply.score is None, "got no score, and are left out of the mean"),
}


def flags(after: Sequence[Reply], before: Sequence[Reply] = ()) -> list[Flag]:
    """What is wrong with most of the replies `after`, or with clearly more of them than `before`."""
    if not after:
        return []
    found = []
    for name, (shows, words) in SYMPTOMS.items():
        if name == UNSCORED and all(map(shows, (*after, *before))):  # there was no judge
            continue
        now, then = fmean(map(shows, after)), fmean(map(shows, before)) if before else None
        if now >= MOST or _has_risen(now, len(after), then, len(before)):
            against = "" if then is None else f", against {then:.0%} before"
            is_as_before = name == "never end" and (then is None or now < then + RISE)
            advice = " Raise `max_new_tokens`." if is_as_before else ""
            found.append(Flag(name, f"{now:.0%} of the replies {words}{against}.{advice}"))
    if not before:
        return found
    now, then = _share_alike(after), _share_alike(before)
    if now >= max(MOST, 2 * then):
        found.append(
            Flag("all alike", f"{now:.0%} of the prompts get the very same reply, against {then:.0%} before.")
        )
    in_tokens = all(reply.length is not None for reply in (*after, *before))
    now, then = (fmean((x.length or 0) if in_tokens else len(x.text) for x in side) for side in (after, before))
    if max(now, then) >= LENGTH_FACTOR * max(min(now, then), 1):
        name, unit = "longer" if now > then else "shorter", "tokens" if in_tokens else "characters"
        found.append(Flag(name, f"The replies are much {name}: {now:,.0f} {unit}, against {then:,.0f} before."))
    return found


def cut_off_drops(cut_off: int, dropped: int) -> str | None:
    """A warning if the filter dropped many pairs for samples that never ended."""
    if not cut_off or cut_off < RISE * dropped:
        return None
    return (
        f"{cut_off:,} of the filter's {dropped:,} drops rest on samples that were cut off, so the reward judged "
        "unfinished replies. Raise `max_new_tokens` in `fdpo_generation_kwargs`."
    )


def _has_risen(now: float, count: int, then: float | None, count_then: int) -> bool:
    """By `RISE` or more, and by two standard errors."""
    if then is None:
        return False
    variance = now * (1 - now) / count + then * (1 - then) / count_then
    return now - then >= max(RISE, 2 * variance**0.5)


def _share_alike(replies: Sequence[Reply]) -> float:
    """The share of the prompts that get the most common reply. Blank replies have a flag of their own."""
    texts = {reply.prompt: reply.text.strip() for reply in replies}
    counts = Counter(text for text in texts.values() if text)
    return max(counts.values(), default=0) / len(texts) if len(texts) >= FEWEST_PROMPTS else 0.0
