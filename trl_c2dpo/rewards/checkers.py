"""Ready-made reward functions."""

import re
from collections.abc import Sequence

from ..data.messages import Text
from ..data.reasoning import without_reasoning


def contains_answer(completions: Sequence[Text], answer: Sequence[object], **_: object) -> list[float | None]:
    """1 if a reply has its row's `answer` as whole words, in any case and outside its reasoning, else 0.

    A row with no answer gets no score.
    """
    return [
        None if right is None or not str(right).strip() else float(_contains(one, str(right).strip()))
        for one, right in zip(completions, answer, strict=True)
    ]


def _contains(completion: Text, answer: str) -> bool:
    reply = without_reasoning(completion)
    text = reply if isinstance(reply, str) else " ".join(str(message.get("content") or "") for message in reply)
    # "5" is not in "15", "0.5", "5.2", "5,000" or "-5".
    pattern = rf"(?<!\w)(?<!\d[.,])(?<!-(?=\d)){re.escape(answer)}(?!\w|[.,]\d)"
    return re.search(pattern, text, re.IGNORECASE) is not None
