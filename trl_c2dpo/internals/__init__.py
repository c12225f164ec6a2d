"""The one place that knows private names of TRL, transformers and DeepSpeed. It bounds their versions."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overridden(target: object, **values: Any) -> Iterator[None]:
    """Give attributes of `target` other values for the length of the block."""
    before = {name: getattr(target, name) for name in values}
    inherited = set(values) - set(vars(target))
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
            if name in inherited:  # such as a method, which should not stay behind on the instance
                vars(target).pop(name, None)
