"""Comparing a model's completions with a baseline's, by a language model's verdicts or by rewards."""

import re
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from ..estimates import Estimate, by_prompt, rate_estimate
from .endpoint import Answer, Endpoint, without_reasoning
from .templates import fill

LETTER_AND_REMARK = re.compile(
    r"(?:(?:reply|response|summary|answer|assistant) ?)?\(?([AB])\s*((?:[.,;:!()–—-]|because\b|since\b).*)?", re.I
)


class Judgement(TypedDict):
    """The judge's answer for one order of the two completions."""

    model_is: str  # "A" or "B"
    preferred: str | None
    text: str
    refusal: str | None


class Verdict(TypedDict):
    score: float | None  # 1 for a win, 0.5 for a tie, 0 for a loss, None if unparsed
    orders: NotRequired[list[Judgement]]


@dataclass
class WinRate:
    estimate: Estimate
    wins: int
    ties: int
    losses: int
    unparsed: int

    def as_json(self) -> dict[str, object]:
        counts = {"wins": self.wins, "ties": self.ties, "losses": self.losses, "unparsed": self.unparsed}
        return self.estimate.as_json("win_rate") | counts


def read_preference(answer: str) -> str | None:
    """The letter after the last `Preferred:`, ignoring quotes and Markdown. None if it is missing or ambiguous."""
    plain = re.sub(r"""</?(?:b|\w\w+)>|[*_`"'“”‘’«»\[\]<>]""", "", without_reasoning(answer))
    *before, after = re.split(r"(?i)\bpreferred[ \t]*[:：]", plain)
    if not before or (len(before) > 1 and re.fullmatch(r"\s*[AB][ \t]*(or|and|[/,|])?[ \t]*", before[-1])):
        return None  # The second is the instruction repeated: "Preferred: A or Preferred: B".
    line = after.strip().split("\n")[0]
    match = LETTER_AND_REMARK.fullmatch(line)
    if not match or re.search(r"\b[AB]\b", (match[2] or "").replace(match[1].upper(), "")):
        return None
    return match[1].upper()


def judge(endpoint: Endpoint, template: str, comparisons: list[tuple[str, str, str]]) -> list[Verdict]:
    """Judge each (prompt, completion, baseline's completion) in both orders. Equal completions tie without a call."""
    conversations = [
        [{"role": "user", "content": fill(template, prompt=prompt, reply_a=a, reply_b=b)}]
        for prompt, own, other in comparisons
        if own != other
        for a, b in ((own, other), (other, own))
    ]
    answers = iter(endpoint.ask(conversations, "Judging"))
    return [
        {"score": 0.5, "orders": []} if own == other else _verdict(next(answers), next(answers))
        for _, own, other in comparisons
    ]


def _verdict(model_first: Answer, baseline_first: Answer) -> Verdict:
    orders = [
        Judgement(model_is=position, preferred=read_preference(answer.text), text=answer.text, refusal=answer.refusal)
        for position, answer in (("A", model_first), ("B", baseline_first))
    ]
    won = [order["preferred"] == order["model_is"] for order in orders if order["preferred"]]
    return {"score": sum(won) / 2 if len(won) == 2 else None, "orders": orders}


def by_reward(rewards: list[float | None], baseline_rewards: list[float | None]) -> list[Verdict]:
    return [
        {"score": None if a is None or b is None else 0.5 if a == b else float(a > b)}
        for a, b in zip(rewards, baseline_rewards, strict=True)
    ]


def tally(verdicts: list[Verdict], samples: int) -> WinRate:
    scores = [verdict["score"] for verdict in verdicts]
    wins, ties, losses, unparsed = map(scores.count, (1, 0.5, 0, None))
    return WinRate(rate_estimate(by_prompt(scores, samples)), wins, ties, losses, unparsed)
