"""Every command's parser: the fields of dataclasses are its flags, and the keys of its `--config` file.

It imports no Hugging Face library, so that `--help` is instant. The training commands mix in `HfArgumentParser`.
"""

import argparse
import dataclasses
import functools
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, NoReturn, TypeVar, get_args, get_origin

from ..errors import InputError, did_you_mean
from . import recipes

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


def parse_config(command: str, argv: list[str], kind: type[Config]) -> Config:
    """Build the dataclass `kind` from a command line. Its docstring is the command's description.

    Each field is `Annotated[type, help, *aliases]`. A keyword-only one is a flag, and any other is positional.
    """
    parser = Parser(prog=f"trl-c2dpo {command}", description=kind.__doc__, allow_abbrev=False)
    parser.add_argument("--config", metavar="YAML", help="a file or recipe with any of these keys; flags override it")
    for field in dataclasses.fields(kind):
        parser.add_field(field)
    flags, config = split_config(argv)
    config = {key.replace("-", "_"): json.dumps(x) if isinstance(x, dict) else x for key, x in config.items()}
    values = parser.read(flags, config)
    for field in dataclasses.fields(kind):
        value, annotation = values[field.name], get_args(field.type)[0]
        if value in (None, []) and field.default is dataclasses.MISSING:
            raise InputError(f"{f'--{field.name}' if field.kw_only else field.name.upper()} is required.")
        if isinstance(value, list) and get_origin(annotation) is not list:
            raise InputError(f"`{field.name}` takes one value, not {value}.")
        if value is None and NoneType not in get_args(annotation):
            values[field.name] = field.default  # a key that the file leaves empty
    return build(kind, values)


def split_config(argv: list[str], is_sweep: bool = False) -> tuple[list[str], dict[str, object]]:
    """The flags other than `--config`, and the settings in that file. Its `env` is applied at once.

    The keys under its `sweep` are for that command alone.
    """
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    given, flags = parser.parse_known_args(argv)
    config = recipes.read_config(given.config) if given.config else {}
    if not isinstance(environment := config.pop("env", {}), dict):
        raise InputError(f"`env` in {given.config} must map names to values.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    if not isinstance(for_sweep := config.pop("sweep", None) or {}, dict):
        raise InputError(f"`sweep` in {given.config} must map keys to values.")
    return flags, config | for_sweep if is_sweep else config


def build(kind: type[Config], values: Mapping[str, object]) -> Config:
    """The dataclass `kind`, from those of `values` that are its fields."""
    return kind(**{own.name: values[own.name] for own in dataclasses.fields(kind) if own.name in values and own.init})


def optional_int(text: str) -> int | None:
    return None if text.lower() in ("none", "null") else int(text)


class Parser(argparse.ArgumentParser):
    help_flag = "--help"
    old_keys: Mapping[str, str] = {}

    @functools.cached_property
    def actions(self) -> dict[str, argparse.Action]:
        """Each key's first flag, which is `--x` and not the `--no_x` that follows it."""
        return {}

    def add_argument(self, *names: str, **options: object) -> argparse.Action:
        action = super().add_argument(*names, **options)  # type: ignore[arg-type]
        if action.dest not in ("help", "config"):
            self.actions.setdefault(action.dest, action)
        return action

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add_field(self, field: dataclasses.Field[object]) -> None:
        annotation, text, *aliases = get_args(field.type)
        kind = (get_args(annotation) or [annotation])[0]
        default = None if field.default is dataclasses.MISSING else field.default
        flags = [*dict.fromkeys([*aliases, f"--{field.name}", f"--{field.name.replace('_', '-')}"])]
        if kind is bool:
            self.add_argument(*flags, action=argparse.BooleanOptionalAction, default=False, help=text)
        elif not field.kw_only:  # optional to argparse, since the file may give it
            count = "*" if get_origin(annotation) is list else "?"
            self.add_argument(field.name, type=kind, nargs=count, metavar=field.name.upper(), help=text)
        else:
            self.add_argument(
                *flags,
                dest=field.name,
                type=optional_int if annotation == int | None else kind,
                default=default,
                metavar="N" if kind in (int, float) else field.name.rpartition("_")[2].upper(),
                help=text if default in (None, "") else f"{text} (default: {default})",
            )

    def read(self, flags: list[str], config: Mapping[str, object]) -> dict[str, object]:
        """The value of every key: from `flags`, else from `config`, else its default."""
        actions = self.actions
        self._reject([key for key in config if key not in actions], actions)
        self.set_defaults(**{key: _as_default(value, actions[key]) for key, value in config.items()})
        values, rest = self.parse_known_args(flags)
        self._reject([flag[2:].split("=")[0].replace("-", "_") for flag in rest if flag.startswith("--")], actions)
        if rest:
            raise InputError(f"Cannot tell what `{' '.join(rest)}` is for. Write each setting as `--key value`.")
        return vars(values)

    def _reject(self, unknown: list[str], known: Collection[str]) -> None:
        problems = [
            f"`{key}` is no longer a setting. {self.old_keys[key]}."
            if key in self.old_keys
            else f"`{key}` is not a setting.{did_you_mean(key, known) or f' `{self.help_flag}` lists them.'}"
            for key in unknown
        ]
        if problems:
            raise InputError("\n".join(problems))


def _as_default(value: object, action: argparse.Action) -> object:
    """Have a YAML value read as its flag would be, since YAML takes `5e-7` for text and `no` for false.

    argparse applies a flag's type to a default that is a string.
    """
    takes_list = action.nargs in ("+", "*")
    if isinstance(value, list | dict) and not takes_list and action.type in (float, int, optional_int):
        raise InputError(f"`{action.dest}` takes one value, not {value}.")
    if action.nargs == 0 and not isinstance(value, bool | None):
        raise InputError(f"`{action.dest}` is true or false, not {value!r}.")
    if isinstance(value, list) and action.type in (float, Path):
        return [_as_item(item, action) for item in value]
    if value is None or isinstance(value, list | dict) or action.nargs == 0:
        return value
    if takes_list:
        return [_as_item(value, action)]
    return "no" if value is False and action.nargs != "?" else str(value)


def _as_item(value: object, action: argparse.Action) -> object:
    try:
        return action.type(value)  # type: ignore[arg-type, misc, operator]  # typeshed allows strings only
    except (TypeError, ValueError):
        raise InputError(f"`{action.dest}` cannot be {value!r}. Write a list of its values in brackets.") from None
