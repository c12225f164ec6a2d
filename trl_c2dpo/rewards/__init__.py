"""Scoring completions with a reward model or a function."""

from .checkers import contains_answer
from .reward import Reward

__all__ = ["Reward", "contains_answer"]
