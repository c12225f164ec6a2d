"""Reward functions in TRL's form: importing one by its name, and calling it with the columns that it takes."""

import asyncio
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

from ..errors import InputError, did_you_mean
from ..system.fingerprint import hash_of
from .inputs import Columns

ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


def names_function(spec: object) -> bool:
    """Whether `spec` is `module:function`. A Hub id has no colon, and a folder that exists is a model."""
    return isinstance(spec, str) and bool(re.fullmatch(r"[^:]+:\s*[\w.]+", spec)) and not Path(spec).exists()


def import_function(spec: str) -> Callable[..., object]:
    """Import `module:function` with the current folder on the path, or `path/file.py:function` with that file's."""
    module, name = (part.strip() for part in spec.split(":"))
    file = Path(module).expanduser().resolve() if module.endswith(".py") else None
    folder = file.parent if file else Path.cwd()
    if os.fspath(folder) not in sys.path:
        sys.path.insert(0, os.fspath(folder))
    try:
        if file:
            module = _import_file(file)
        found = resolve_name(f"{module}:{name}")
    except Exception as error:  # the user's module may raise anything
        imported = sys.modules.get(module)
        where = f"It was looked for in {folder} and among the installed packages."
        if imported:
            where = f"The module is {getattr(imported, '__file__', module)}.{did_you_mean(name, dir(imported))}"
        raise InputError(f"Cannot import the reward `{spec}`: {type(error).__name__}: {error}. {where}") from None
    if not callable(found) or inspect.isclass(found):
        raise InputError(f"The reward `{spec}` must be a function, and is {found!r:.80}.")
    return found


def _import_file(file: Path) -> str:
    """Returns the module's name. Files of one name in two folders must not stand for each other."""
    name = f"reward_{hash_of(str(file))}"
    if name not in sys.modules:
        spec = cast(ModuleSpec, spec_from_file_location(name, file))
        sys.modules[name] = module = module_from_spec(spec)
        try:
            cast(Loader, spec.loader).exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return name


class RewardFunction:
    def __init__(self, function: Callable[..., object]) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters

    @property
    def name(self) -> str | None:
        """With its file. None for a lambda or a callable object, which a name does not tell from others."""
        name = getattr(self.function, "__qualname__", "<")
        return None if "<" in name or not self.file else f"{self.file}:{name}"

    @property
    def file(self) -> Path | None:
        file = getattr(inspect.getmodule(self.function), "__file__", None)
        return Path(file).resolve() if file else None

    def require_columns(self, columns: Collection[str]) -> None:
        for name, parameter in self.parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not is_variadic and name not in (*ALWAYS_GIVEN, *columns):
                raise InputError(
                    f"The reward function takes `{name}`, which is no column of the data. It can be given: "
                    f"{', '.join([*ALWAYS_GIVEN, *columns])}.{did_you_mean(name, [*ALWAYS_GIVEN, *columns])}"
                )

    def __call__(self, columns: Columns, places: list[int]) -> object:
        """The scores of the completions at `places`."""
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        wanted = [name for name in columns if takes_all or name in self.parameters]
        result = self.function(**{name: [columns[name][i] for i in places] for name in wanted})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def source_fingerprint(self) -> str | None:
        """A hash of the file that defines the function. It cannot see what that file imports or reads."""
        return hash_of(self.file.read_bytes().hex()) if self.file else None
