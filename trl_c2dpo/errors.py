"""Errors that the user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, file or model cannot be used. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run cannot go on. The message names the cause and what is safe on disk."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append that suggests the nearest of `known`, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean `{near[0]}`?" if near else ""
