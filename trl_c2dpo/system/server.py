"""An OpenAI-compatible server that the user has named: its client, its key, and asking it many things at once."""

import ipaddress
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar
from urllib.parse import SplitResult, urlsplit

from tqdm.auto import tqdm

from ..errors import InputError

T = TypeVar("T")
R = TypeVar("R")

RETRIES = 6


class Server:
    """`role`, `flag` and `key_variable` say in messages what this is, and where its address and key came from."""

    def __init__(self, url: str, role: str, flag: str, key_variable: str, concurrency: int) -> None:
        try:
            import openai
        except ImportError:
            raise InputError(f"{flag} needs the OpenAI client: pip install openai") from None
        self.role, self.flag, self.key_variable, self.concurrency = role, flag, key_variable, concurrency
        if not (parts := split_http_url(url)):
            raise InputError(f"{flag} must be a whole address, such as http://localhost:8000/v1.")
        if "@" in parts.netloc or parts.query:
            raise InputError(f"{flag} is recorded, so it may hold no password or query. Put a key in {key_variable}.")
        self.url = url.strip().rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} holds a line break or another character that cannot be part of a key.")
        # The user's text goes to this address alone: not on to another, and not from this machine through a proxy.
        http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not _is_loopback(str(parts.hostname)))
        self.client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", max_retries=RETRIES, http_client=http
        )

    def listed_models(self) -> list[dict[str, object]]:
        """Empty if the server does not say. Raises if nothing listens or the key is wrong."""
        import openai

        try:
            listing = self.client.with_options(max_retries=1, timeout=30).models.list()
            return [model.to_dict(warnings=False) for model in listing.data]
        except openai.APITimeoutError:
            pass
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            if "scope" not in str(error):  # A restricted key may chat, and yet not list models.
                raise InputError(self.explain(error)) from None
        except (openai.APIError, ValueError, AttributeError, TypeError):
            pass  # Not every server lists its models.
        return []

    def as_answered(
        self, ask: Callable[[T], R], requests: Sequence[T], description: str
    ) -> Generator[tuple[int, R], None, None]:
        """The place and the answer of each request, as they arrive. Closing the iterator cancels the rest."""
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            calls = {pool.submit(ask, request): place for place, request in enumerate(requests)}
            for call in tqdm(as_completed(calls), description, len(calls), leave=False, disable=not calls):
                yield calls[call], call.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def explain(self, error: Exception) -> str:
        status = getattr(error, "status_code", 0)
        hints = {
            401: f" Check {self.key_variable}.",
            404: f" Check the model's name, and whether {self.flag} should end in /v1.",
        }
        hint = (
            f" It redirects, which is not followed: give the final address as {self.flag}."
            if status // 100 == 3
            else ""
        )
        said = self.hide_key(str(error))[:500].rstrip(".")
        return f"The {self.role} at {self.url} failed: {said}.{hints.get(status, hint)}"

    def hide_key(self, text: str) -> str:
        """Servers may echo the key. Placeholders such as `EMPTY` or `x` are no secret, and occur in ordinary text."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def is_rejection(error: Exception) -> bool:
    """Whether the server turned down this one request."""
    return getattr(error, "status_code", None) in (400, 413, 422)


def split_http_url(url: str) -> SplitResult | None:
    """None unless `url` is a whole http(s) address."""
    try:
        parts = urlsplit(url.strip())
        return parts if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 else None
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
