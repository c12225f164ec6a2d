"""Asking a language model behind an OpenAI-compatible endpoint."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from tqdm.auto import tqdm

from ..errors import InputError, RunError
from .cache import Cache

logger = logging.getLogger(__name__)

Messages = list[dict[str, str]]

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 6
MAX_TOKENS = 1024


@dataclass
class Answer:
    text: str = ""
    refusal: str | None = None  # Why the endpoint would not take this one request: too long, say, or filtered.


class Endpoint:
    def __init__(self, url: str, model: str, cache: Cache, concurrency: int = 8) -> None:
        try:
            import openai
        except ImportError:
            raise InputError("--judge_url needs the OpenAI client: pip install openai") from None
        self.url, self.model, self.cache, self.concurrency = _checked(url), model, cache, concurrency
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a line break or another character that cannot be part of a key.")
        self._client = openai.OpenAI(base_url=self.url, api_key=self._key or "none", max_retries=RETRIES)
        self._options: dict[str, Any] = {"temperature": 0, "max_tokens": MAX_TOKENS}

    def check(self) -> None:
        """Fail before any sampling if nothing listens or the key is wrong. An earlier answer is proof enough."""
        import openai

        if self.cache.folder.exists():
            return
        try:
            self._client.with_options(max_retries=1, timeout=30).models.with_raw_response.list()
        except openai.APITimeoutError:
            pass
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            if "scope" not in str(error):  # A restricted key may chat, and yet not list models.
                raise InputError(self._explain(error)) from None
        except openai.APIError:
            pass  # Not every server lists its models.

    def ask(self, conversations: list[Messages], description: str) -> list[Answer]:
        """One answer each. Each is on disk as soon as it arrives, and equal conversations are asked once."""
        distinct = {json.dumps(messages): messages for messages in conversations}
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            calls = {name: pool.submit(self._answer, messages) for name, messages in distinct.items()}
            for call in tqdm(as_completed(calls.values()), description, len(calls), disable=not calls):
                call.result()
        finally:
            pool.shutdown(cancel_futures=True)
        answers = [calls[json.dumps(messages)].result() for messages in conversations]
        if refusals := [answer.refusal for answer in answers if answer.refusal]:
            if len(refusals) == len(answers):
                raise RunError(f"The judge took no request at all. {refusals[0]}")
            logger.warning(f"The judge turned down {len(refusals)} requests, which count as unparsed. {refusals[0]}")
        return answers

    def _answer(self, messages: Messages) -> Answer:
        import openai

        key = [self.url, self.model, messages]
        if (text := self.cache.get(key)) is not None:
            return Answer(text)
        try:
            text = self._hide_key(self._complete(messages))
        except (openai.APIError, json.JSONDecodeError) as error:
            if getattr(error, "status_code", None) in (400, 413, 422):
                return Answer(refusal=self._explain(error))
            advice = "Its answers so far are saved: run the same command to go on."
            raise RunError(f"{self._explain(error)} {advice}") from None
        self.cache.put(key, text)
        return Answer(text)

    def _complete(self, messages: Any) -> str:
        import openai

        options = self._options
        try:
            completion = self._client.chat.completions.create(model=self.model, messages=messages, **options)
        except openai.BadRequestError as error:
            # Some newer models take no temperature, and know the length limit by another name.
            if "temperature" in options and "temperature" in str(error):
                self._options = {name: value for name, value in options.items() if name != "temperature"}
            elif "max_tokens" in options and "max_tokens" in str(error) and "support" in str(error):
                self._options = {name.replace("max_", "max_completion_"): value for name, value in options.items()}
            else:
                raise
            return self._complete(messages)
        if not getattr(completion, "choices", None):
            raise RunError(f"{self.url} did not answer with a chat completion. Should --judge_url end in /v1?")
        return completion.choices[0].message.content or ""

    def _explain(self, error: Exception) -> str:
        hints = {
            401: f" Check {KEY_VARIABLE}.",
            404: " Check --judge_model, and whether --judge_url should end in /v1.",
        }
        hint = hints.get(getattr(error, "status_code", 0), "")
        return f"The judge at {self.url} failed: {self._hide_key(str(error))[:500].rstrip('.')}.{hint}"

    def _hide_key(self, text: str) -> str:
        """Servers may echo the key. Placeholders such as `EMPTY` or `x` are no secret, and occur in honest text."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("--judge_url must be a whole address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise InputError(f"--judge_url is recorded, so it may hold no password or query. Put a key in {KEY_VARIABLE}.")
    return url.strip().rstrip("/").removesuffix("/chat/completions")
