"""MT-Bench (Zheng et al., 2023): two-turn questions, each answer graded on its own with FastChat's prompts."""

import base64
import json
import logging
import re
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from statistics import fmean
from typing import TypedDict
from urllib.parse import unquote

from ..errors import InputError
from ..estimates import Estimate, mean_estimate
from ..system.files import replacing
from ..system.fingerprint import hash_of
from ..system.server import split_http_url
from .endpoint import Endpoint, Messages, without_reasoning
from .templates import fill

logger = logging.getLogger(__name__)

FASTCHAT = "https://raw.githubusercontent.com/lm-sys/FastChat/main/fastchat/llm_judge/data"
# Where each file lies under FastChat's data folder, then where it may lie in a flat copy.
PLACES = {
    "questions": ("mt_bench/question.jsonl", "question.jsonl"),
    "prompts": ("judge_prompts.jsonl", "../judge_prompts.jsonl"),
    "references": (
        "mt_bench/reference_answer/gpt-4.jsonl",
        "reference_answer/gpt-4.jsonl",
        "reference_answer_gpt-4.jsonl",
        "gpt-4.jsonl",
    ),
}
TEMPERATURES = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}
WITH_REFERENCE = ("math", "reasoning", "coding")
MAX_NEW_TOKENS = 1024


@dataclass
class Question:
    id: int
    category: str
    turns: list[str]
    references: list[str]
    rubrics: list[tuple[str, str]]  # For each turn, the judge's system prompt and template.


@dataclass
class GradedTurn:
    """A line of mt_bench.jsonl."""

    question_id: int
    category: str
    turn: int
    question: str
    answer: str
    rating: float | None
    text: str  # what the judge wrote
    refusal: str | None


@dataclass
class Grades:
    score: Estimate
    turns: dict[str, float | None]
    categories: dict[str, float | None]
    unparsed: int

    def as_json(self) -> dict[str, object]:
        means = {"turns": self.turns, "categories": self.categories}
        return {**self.score.as_json("score"), **means, "unparsed": self.unparsed}


class _FastChatLine(TypedDict, total=False):
    """Each of the three files has some of these keys."""

    question_id: int
    category: str
    turns: list[str]
    choices: list[dict[str, list[str]]]
    name: str
    system_prompt: str
    prompt_template: str


def read_questions(source: str, downloads: Path) -> list[Question]:
    """`source` is a folder, the URL of FastChat's data folder, or "fetch" for the one on GitHub."""
    if source == "fetch" or "://" in source:
        folder = _fetch(FASTCHAT if source == "fetch" else source, downloads)
    else:
        folder = Path(source) / "fastchat/llm_judge/data" if (Path(source) / "fastchat").is_dir() else Path(source)
    rows = {name: _read_lines(folder, places) for name, places in PLACES.items()}
    try:
        rubrics = {row["name"]: (row["system_prompt"], row["prompt_template"]) for row in rows["prompts"]}
        references = {row["question_id"]: row["choices"][0]["turns"] for row in rows["references"]}
        questions = []
        for row in rows["questions"]:
            number, has_reference = row["question_id"], row["category"] in WITH_REFERENCE
            if has_reference and number not in references:
                raise InputError(f"MT-Bench question {number} in {folder} has no reference answer.")
            if not isinstance(row["turns"], list) or len(row["turns"]) != 2:
                raise InputError(f"MT-Bench question {number} in {folder} does not have two turns.")
            name = "single-math-v1" if has_reference else "single-v1"
            both = [rubrics[name], rubrics[f"{name}-multi-turn"]]
            questions.append(
                Question(number, row["category"], row["turns"], references[number] if has_reference else [], both)
            )
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(f"The MT-Bench files in {folder} are not as FastChat has them: {error!r}") from None
    return questions


def _fetch(url: str, downloads: Path) -> Path:
    """Any part of the URL but its host may be a credential, so only the host is ever shown or written."""
    if not (parts := split_http_url(url)):
        raise InputError("--mt_bench must be a folder, `fetch` or a whole http(s) address.")
    login, _, host = parts.netloc.rpartition("@")
    path = parts.path.rstrip("/")
    folder = downloads / f"mt_bench-{hash_of([host, path])}"
    for place, *_ in PLACES.values():
        if not (folder / place).exists():
            logger.info(f"Fetching {place} from {host}")
            request = urllib.request.Request(parts._replace(netloc=host, path=f"{path}/{place}").geturl())
            if login:
                pair = unquote(login if ":" in login else f"{login}:")
                request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
            try:
                with urllib.request.urlopen(request, timeout=60) as response:
                    content = response.read()
                json.loads(content.strip().split(b"\n")[0])  # Do not save a proxy's error page.
            except (OSError, ValueError, HTTPException) as error:
                cause = error if isinstance(error, OSError) else type(error).__name__  # the others may quote the URL
                raise InputError(
                    f"Cannot fetch {place} from {host}: {cause}. --mt_bench also takes a folder."
                ) from None
            with replacing(folder / place) as scratch:
                scratch.write_bytes(content)
    return folder


def _read_lines(folder: Path, places: tuple[str, ...]) -> list[_FastChatLine]:
    path = next((folder / place for place in places if (folder / place).is_file()), None)
    if path is None:
        raise InputError(
            f"{folder} lacks MT-Bench's {places[0]}. Point --mt_bench at FastChat's fastchat/llm_judge/data, "
            "or pass `--mt_bench fetch`."
        )
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise InputError(f"{path}, line {number}, is not JSON: {error}") from None
    return rows


def answer(
    questions: list[Question], complete: Callable[[list[Messages], list[tuple[int, int]], float], list[str]]
) -> list[list[str]]:
    """Both answers to each question. `complete` gets conversations, a (question, turn) for each, and a temperature."""
    chats: list[Messages] = [[] for _ in questions]
    temperatures = [TEMPERATURES.get(question.category, 0) for question in questions]
    for turn in range(2):
        for temperature in sorted(set(temperatures)):
            group = [i for i, own in enumerate(temperatures) if own == temperature]
            for i in group:
                chats[i] = [*chats[i], {"role": "user", "content": questions[i].turns[turn]}]
            texts = complete([chats[i] for i in group], [(i, turn) for i in group], temperature)
            for i, text in zip(group, texts, strict=True):
                chats[i] = [*chats[i], {"role": "assistant", "content": text.strip()}]
    return [[message["content"] for message in chat[1::2]] for chat in chats]


def read_rating(text: str) -> float | None:
    """The first `[[n]]`, else the first `[n]`. None if there is none, or it is off the scale."""
    text = without_reasoning(text)
    match = re.search(r"\[\[(\d+\.?\d*)\]\]", text) or re.search(r"\[(\d+\.?\d*)\]", text)
    return float(match[1]) if match and 1 <= float(match[1]) <= 10 else None


def grade(endpoint: Endpoint, questions: list[Question], answers: list[list[str]]) -> list[GradedTurn]:
    asked, conversations = [], []
    for question, own in zip(questions, answers, strict=True):
        texts = {"question": question.turns, "answer": own, "ref_answer": question.references}
        fields = {f"{name}_{i}": text for name, turns in texts.items() for i, text in enumerate(turns, 1)}
        for turn, (system, template) in enumerate(question.rubrics):
            request = fill(template, question=question.turns[turn], answer=own[turn], **fields)
            conversations.append([{"role": "system", "content": system}, {"role": "user", "content": request}])
            asked.append((question.id, question.category, turn + 1, question.turns[turn], own[turn]))
    judged = zip(asked, endpoint.ask(conversations, "Grading MT-Bench"), strict=True)
    return [GradedTurn(*turn, read_rating(said.text), said.text, said.refusal) for turn, said in judged]


def summarize(graded: list[GradedTurn]) -> Grades:
    def ratings_by(name: str) -> dict[str, list[float]]:
        groups: dict[str, list[float]] = {}
        for turn in graded:
            groups.setdefault(str(getattr(turn, name)), []).extend([] if turn.rating is None else [turn.rating])
        return groups

    def means_by(name: str) -> dict[str, float | None]:
        return {key: fmean(ratings) if ratings else None for key, ratings in ratings_by(name).items()}

    score = mean_estimate([ratings for ratings in ratings_by("question_id").values() if ratings])
    return Grades(score, means_by("turn"), means_by("category"), sum(turn.rating is None for turn in graded))
