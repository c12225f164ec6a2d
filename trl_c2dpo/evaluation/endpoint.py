"""Asking a language model behind an OpenAI-compatible endpoint."""

import contextlib
import json
import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from ..errors import RunError
from ..system.cache import Cache
from ..system.server import Server, is_rejection

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletionMessageParam

logger = logging.getLogger(__name__)

Messages = list[dict[str, str]]

KEY_VARIABLE = "OPENAI_API_KEY"
# An answer that is cut off is asked for again with a higher token limit, since a reasoning judge thinks first.
FIRST_TOKEN_LIMIT, MAX_TOKEN_LIMIT = 1024, 16384
CUT_OFF = "The judge's answer was cut off"
MAX_CUT_OFF = 8  # With this many cut off and none answered, more calls would only cost money.


@dataclass
class Answer:
    text: str = ""
    refusal: str | None = None  # Why there is no answer: the request was too long, say, or the answer cut off.


def without_reasoning(text: str) -> str:
    """What follows a `<think>` block, whose opening tag may have been part of the prompt."""
    answer = re.split(r"</think(?:ing)?>", text)[-1].strip()
    return "" if re.match(r"<think(?:ing)?>", answer) else answer


class Endpoint:
    def __init__(self, url: str, model: str, cache: Cache, concurrency: int = 8) -> None:
        self.server = Server(url, "judge", "--judge_url", KEY_VARIABLE, concurrency)
        self.url, self.model, self.cache = self.server.url, model, cache
        # What the server has turned out to need.
        self._limit, self._takes_temperature, self._takes_max_tokens = FIRST_TOKEN_LIMIT, True, True

    def check(self) -> None:
        """Fail before any sampling if nothing listens or the key is wrong. Skipped once an answer is cached."""
        if not self.cache.folder.exists():
            self.server.listed_models()

    def ask(self, conversations: list[Messages], description: str) -> list[Answer]:
        """One answer each. Each is on disk as soon as it arrives, and equal conversations are asked once."""
        distinct = {json.dumps(messages): messages for messages in conversations}
        names, answered, cut_off = list(distinct), {}, 0
        with contextlib.closing(self.server.as_answered(self._answer, [*distinct.values()], description)) as arriving:
            for place, answer in arriving:
                answered[names[place]] = answer
                cut_off += (answer.refusal or "").startswith(CUT_OFF)
                if cut_off == len(answered) == MAX_CUT_OFF:
                    raise RunError(answer.refusal)
        answers = [answered[json.dumps(messages)] for messages in conversations]
        if refusals := [answer.refusal for answer in answers if answer.refusal]:
            if len(refusals) == len(answers):
                raise RunError(f"The judge answered no request at all. {refusals[0]}")
            logger.warning(
                f"The judge did not answer {len(refusals)} requests, which count as unparsed. {refusals[0]}"
            )
        return answers

    def _answer(self, messages: Messages) -> Answer:
        import openai

        key = [self.url, self.model, messages]
        if isinstance(text := self.cache.get(key), str) and without_reasoning(text):
            return Answer(text)
        try:
            answer = self._with_enough_tokens(messages)
        except (openai.APIError, json.JSONDecodeError) as error:
            if is_rejection(error):
                return Answer(refusal=self.server.explain(error))
            advice = "Its answers so far are saved: run the same command to go on."
            raise RunError(f"{self.server.explain(error)} {advice}") from None
        if not answer.refusal:
            self.cache.put(key, answer.text)
        return answer

    def _with_enough_tokens(self, messages: Messages) -> Answer:
        """Raise the length limit while the answer is cut off, and lower it while the server rejects it."""
        import openai

        limit, too_low, highest = self._limit, 0, MAX_TOKEN_LIMIT
        while limit > too_low:
            try:
                answer = self._complete(messages, limit)
            except openai.APIError as error:
                if limit == FIRST_TOKEN_LIMIT or not is_rejection(error):
                    raise
                limit = highest = limit // 2
                continue
            if answer:
                self._limit = max(self._limit, limit)
                return answer
            too_low, limit = limit, min(4 * limit, highest)
        cause = ", and its server rejects twice as many" if highest < MAX_TOKEN_LIMIT else ""
        advice = "Use a judge that reasons less, or serve it with a longer context."
        return Answer(refusal=f"{CUT_OFF} at {too_low:,} tokens{cause}. {advice}")

    def _complete(self, messages: Messages, limit: int) -> Answer | None:
        """None if the answer was cut off."""
        import openai

        temperature, max_tokens = self._takes_temperature, self._takes_max_tokens  # other threads may change them
        try:
            completion = self.server.client.chat.completions.create(
                model=self.model,
                messages=cast("list[ChatCompletionMessageParam]", messages),
                temperature=0 if temperature else openai.omit,
                max_tokens=limit if max_tokens else openai.omit,
                max_completion_tokens=openai.omit if max_tokens else limit,
            )
        except openai.BadRequestError as error:
            # Some newer models take no temperature, and know the length limit by another name.
            said = str(error).lower()
            if temperature and "temperature" in said:
                self._takes_temperature = False
            elif max_tokens and "max_tokens" in said and re.search("unsupported|not support", said):
                self._takes_max_tokens = False
            else:
                raise
            return self._complete(messages, limit)
        if not getattr(completion, "choices", None):
            raise RunError(f"{self.url} did not answer with a chat completion. Should --judge_url end in /v1?")
        choice = completion.choices[0]
        if choice.finish_reason == "length":
            return None
        if choice.finish_reason == "content_filter":
            return Answer(refusal="The judge's content filter stopped its answer.")
        if choice.finish_reason in ("abort", "error", "model_length"):  # as vLLM and Mistral's API have them
            return Answer(refusal=f"The judge's answer broke off: {choice.finish_reason}.")
        if refusal := getattr(choice.message, "refusal", None):
            return Answer(refusal=f"The judge refused: {self.server.hide_key(refusal)[:500]}")
        text = self.server.hide_key(getattr(choice.message, "content", None) or "")
        return Answer(text) if without_reasoning(text) else Answer(refusal="The judge's answer was empty.")
