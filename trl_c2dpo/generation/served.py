"""Sampling from a model that vLLM, SGLang or llama.cpp already serves."""

import contextlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from ..data.columns import Row
from ..data.messages import REASONING_FIELDS, Message, Text
from ..data.reasoning import in_standard_form, with_reasoning
from ..errors import InputError, RunError, did_you_mean
from ..system.adapter_base import sample_files
from ..system.cache import Cache
from ..system.files import Json
from ..system.server import Server, is_rejection
from .next_token import SamplingSettings
from .rollout import Exchange, Rollout
from .sampling import Sample

logger = logging.getLogger(__name__)

KEY_VARIABLE = "MODEL_API_KEY"  # not the judge's, which may be a hosted service's
SEEDS = 2**31 - 1  # llama.cpp's have 32 bits, and the highest asks for a random one
# Servers default to settings of their own or of the model's. These values turn each off, in all three.
NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class ServedModel:
    """The server renders the chat template and parses the replies. Each sample is on disk as soon as it arrives."""

    def __init__(self, url: str, name: str, flag: str, cache: Cache, concurrency: int) -> None:
        self.server, self.name, self.cache = Server(url, "model", flag, KEY_VARIABLE, concurrency), name, cache
        self.server.client.organization = self.server.client.project = None
        self.unknown: set[str] = set()  # of `NEUTRAL`, the settings that the server has turned out not to take
        cards = self.server.listed_models()
        names = {str(x): card for card in cards for x in (card.get("id"), *cast(list[str], card.get("aliases") or ()))}
        if names and name not in names:  # llama.cpp would answer with whatever it has loaded
            raise InputError(f"{self.server.url} serves {', '.join(names)}, not `{name}`.{did_you_mean(name, names)}")
        # vLLM and SGLang say where the weights are, which this machine may see too, and llama.cpp gives their size.
        root, sizes = map(names.get(name, {}).get, ("root", "meta"))
        self.identity = [
            self.server.url,
            name,
            root,
            sizes,
            sample_files(Path(str(root or name)).glob("*.safetensors")),
        ]

    def draw(self, rows: Sequence[Row], seeds: Sequence[int], kwargs: Mapping[str, object] | None) -> list[Rollout]:
        settings = SamplingSettings.of(kwargs)
        requests = [self._request(row, seed, settings) for row, seed in zip(rows, seeds, strict=True)]
        answers = {i: cast(Json, x) for i, one in enumerate(requests) if (x := self.cache.get([self.identity, one]))}
        if answers:
            logger.info(
                f"{len(answers):,} samples are from {self.cache.folder}. Delete it if `{self.name}` has changed."
            )
        missing = [i for i in range(len(rows)) if i not in answers]
        arriving = self.server.as_answered(lambda i: self._answer(requests[i], rows[i]), missing, "Sampling")
        with contextlib.closing(arriving):
            answers.update((missing[place], answer) for place, answer in arriving)
        return [_rollout(row["prompt"], answers[i]) for i, row in enumerate(rows)]

    def _request(self, row: Row, seed: int, settings: SamplingSettings) -> Json:
        extra: Json = {**NEUTRAL, "top_k": settings.top_k or NEUTRAL["top_k"]}
        extra |= {"min_tokens": settings.min_new_tokens} if settings.min_new_tokens else {}
        request: Json = {"model": self.name, "max_tokens": settings.max_new_tokens, "seed": seed % SEEDS}
        request |= {"temperature": settings.temperature if settings.do_sample else 0, "top_p": settings.top_p}
        if isinstance(row["prompt"], str):
            return request | {"prompt": row["prompt"], "extra_body": extra}
        extra |= {"chat_template_kwargs": options} if (options := row.get("chat_template_kwargs")) else {}
        tools = [x if "function" in x else {"type": "function", "function": x} for x in row.get("tools") or ()]
        return (
            request | {"messages": _as_sent(row["prompt"]), "extra_body": extra} | ({"tools": tools} if tools else {})
        )

    def _answer(self, request: Json, row: Row) -> Json:
        import openai

        client, unknown = self.server.client, set(self.unknown)  # other threads may add to it
        extra = {name: value for name, value in request["extra_body"].items() if name not in unknown}
        try:
            create = client.chat.completions.create if "messages" in request else client.completions.create
            completion = create(**cast(Json, request | {"extra_body": extra}))
        except (openai.APIError, json.JSONDecodeError) as error:
            refused = {x for x in extra if x in NEUTRAL and extra[x] == NEUTRAL[x] and x in str(error)}
            if refused and is_rejection(error):
                if not refused <= self.unknown:
                    logger.warning(f"The server does not take {', '.join(sorted(refused))}, so its own defaults hold.")
                self.unknown |= refused
                return self._answer(request, row)
            where = f" That was row {row['source_row']}." if is_rejection(error) and "source_row" in row else ""
            advice = "The samples so far are saved: run the same command to go on."
            raise RunError(f"{self.server.explain(error)}{where} {advice}") from None
        if not getattr(completion, "choices", None):
            raise RunError(
                f"{self.server.url} did not answer with a completion. Should {self.server.flag} end in /v1?"
            )
        choice = completion.choices[0].to_dict(warnings=False)
        if choice.get("finish_reason") in ("abort", "error"):
            raise RunError(f"The server broke off a sample. Run the same command to go on. ({self.server.url})")
        answer = {"choice": choice, "tokens": completion.usage and completion.usage.completion_tokens}
        self.cache.put([self.identity, request], answer)
        return answer


def _as_sent(messages: list[Message]) -> list[Message]:
    """The protocol wants each call's arguments as JSON text, and an id that the tool's answer repeats."""
    sent: list[Message] = []
    unanswered: list[str] = []
    for turn, message in enumerate(cast(list[Message], in_standard_form(messages))):
        if calls := message.get("tool_calls"):
            functions = [call.get("function", call) for call in calls]
            unanswered = [call.get("id") or f"c{turn:04d}{n:04d}" for n, call in enumerate(calls)]
            calls = [
                {
                    "id": id,
                    "type": "function",
                    "function": {"name": x["name"], "arguments": _as_json(x.get("arguments"))},
                }
                for id, x in zip(unanswered, functions, strict=True)
            ]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0), **message}
        sent.append(message)
    return sent


def _as_json(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _rollout(prompt: Text, answer: Json) -> Rollout:
    choice, ended = answer["choice"], answer["choice"].get("finish_reason") != "length"
    completion: Text
    if isinstance(prompt, str):
        text = completion = choice.get("text") or ""
    else:
        received = choice.get("message") or {}
        message: Message = {"role": "assistant", "content": received.get("content") or ""}
        if calls := received.get("tool_calls"):
            message["tool_calls"] = [{"type": "function", "function": _as_call(call["function"])} for call in calls]
        reasoning = next(filter(None, map(received.get, REASONING_FIELDS)), "")
        text, completion = f"{reasoning}{message['content']}", [with_reasoning(message, reasoning.strip())]
    # Servers count the end of sequence among the tokens.
    length = None if answer["tokens"] is None else max(answer["tokens"] - ended, 0)
    return Rollout(Sample([], text, ended), Exchange(prompt, completion), length)


def _as_call(function: Json) -> Json:
    arguments = function.get("arguments")
    with contextlib.suppress(TypeError, ValueError):  # a call that was cut off stays text
        arguments = json.loads(cast(str, arguments))
    return {"name": function["name"], "arguments": arguments}
