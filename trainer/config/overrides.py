"""Reads the command line's overrides, and rewrites those that Hydra wouldn't take as they were meant."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainer.config.schema import GROUPS, TOP_LEVEL_KEYS
from trainer.messages import UserError, suggest

PATH_KEYS = ("data.path", "run.dir", "train.init_from", "hydra.run.dir", "hydra.sweep.dir")
_PARSE_ERRORS = (HydraException, RecursionError, ValueError)


@dataclasses.dataclass(frozen=True)
class Override:
    """One argument of the command line, in the parts that it was typed in."""

    prefix: str  # "+" adds a key, "++" adds or sets it, and "~" removes it
    key: str
    text: str | None  # None in ~key

    @classmethod
    def read(cls, argument: str) -> "Override":
        left, equals, text = argument.partition("=")
        key = left.lstrip("+~")
        prefix = left.removesuffix(key)
        if not key or not (equals or prefix == "~"):
            raise UserError(
                f"'{argument}' isn't an override. Write key=value, such as recipe=resnet50, optim.lr=0.1 or "
                'data.path=FOLDER. A value with spaces needs quotes: data.path="my photos".'
            )
        return cls(prefix, key, text if equals else None)

    def __str__(self) -> str:
        return self.prefix + self.key + ("" if self.text is None else f"={self.text}")

    @property
    def group(self) -> str:
        """The config group, if it is one: db in db@backup=mysql."""
        return self.key.partition("@")[0]

    def parse(self, loader: ConfigLoader | None = None) -> types.Override | None:
        """None if Hydra's grammar refuses it. That has no accents or brackets, and file names do."""
        try:
            return OverridesParser.create(loader).parse_overrides([str(self)])[0]
        except _PARSE_ERRORS:
            return None

    def value(self) -> Any:
        """The value as Hydra reads it, or the text if that isn't one value."""
        parsed = self.parse()
        return self.text if parsed is None or parsed.is_sweep_override() else parsed.value()

    def is_sweep(self) -> bool:
        parsed = self.parse()
        return parsed is not None and parsed.is_sweep_override()

    def alternatives(self, loader: ConfigLoader) -> list["Override"]:
        """key=a,b gives key=a and key=b, and what isn't a sweep gives itself. interval(0,1) can't be listed."""
        parsed = self.parse(loader)
        if parsed is None or not parsed.is_sweep_override():
            return [self]
        if not parsed.is_discrete_sweep():
            return []
        return [dataclasses.replace(self, text=text) for text in parsed.sweep_string_iterator()]


def split_override(argument: str) -> tuple[str, str]:
    """The key without its prefix, and the value as it was typed."""
    override = Override.read(argument)
    return override.key, override.text or ""


def keys_of(arguments: Collection[str]) -> frozenset[str]:
    """The keys that those overrides name, without their prefixes."""
    return frozenset(Override.read(argument).key for argument in arguments)


def for_hydra(
    override: Override, known_keys: Collection[str], groups: Collection[str], text_keys: Collection[str]
) -> Override:
    """The override of a value as Hydra needs it, or a `UserError` if the key is unknown.

    `known_keys` are the dotted keys of the config so far, and a misspelt key may also be one of the `groups`. The
    values of `text_keys` stay text even if they look like numbers.
    """
    key = override.key
    values = [known for known in known_keys if known not in GROUPS]  # A file may leave a group empty.
    is_in_config = any(f"{known}.".startswith(f"{key}.") or key.startswith(f"{known}.") for known in values)
    is_known = is_in_config or key in GROUPS
    if not is_known and not override.prefix.startswith("+"):
        raise _unknown_key(override, [*groups, *values])
    if override.prefix == "~":
        return override
    prefix = "++" if is_known and override.prefix else override.prefix
    return Override(prefix, key, _text_for_hydra(override, text_keys))


def meant_value(override: Override) -> Any:
    """Its value, where a path is the text as typed."""
    return override.text if _is_bare_path(override) else override.value()


def as_override(key: str, value: Any) -> str:
    """The override that sets `key` to a Python value."""
    return f"{key}={_in_hydras_grammar(value, key)}"


def quoted(text: str) -> str:
    """`text` as a string in Hydra's grammar, where a backslash is special only before a quote."""
    doubled = re.sub(r"(\\+)(?='|$)", r"\1\1", text)
    escaped = doubled.replace("'", r"\'")
    return f"'{escaped}'"


def _unknown_key(override: Override, known_keys: Collection[str]) -> UserError:
    key = override.key
    group = key.partition(".")[0]
    is_hydras = key.startswith("hydra")
    candidates = [known for known in known_keys if known.startswith("hydra") == is_hydras]
    if "." in key:  # A group's name is near each of its keys.
        candidates = [known for known in candidates if known != group]
    message = f"Unknown key {key}. {suggest(key, candidates)}"
    lacks_only_its_group = any(known.endswith(f".{key}") for known in candidates)
    if not override.prefix and not lacks_only_its_group and "/" not in key and group not in TOP_LEVEL_KEYS:
        message += f" To add it, write +{override}."
    return UserError(message)


def _text_for_hydra(override: Override, text_keys: Collection[str]) -> str:
    """The value, in quotes if Hydra would otherwise refuse or change it. Several values are refused."""
    text = override.text or ""
    parsed = override.parse()
    if parsed is None:
        return quoted(text)
    if _is_bare_path(override):
        return text if not parsed.is_sweep_override() and parsed.value() == text else quoted(text)
    if parsed.is_sweep_override():
        raise several_values(override)
    if override.key in text_keys and type(parsed.value()) in (int, float):
        return quoted(text)  # A column called 1.10 isn't the one called 1.1.
    return text


def _is_bare_path(override: Override) -> bool:
    text = override.text or ""
    return override.key in PATH_KEYS and text not in ("", "null") and not text.startswith(("'", '"'))


def several_values(override: Override) -> UserError:
    return UserError(f"{override} gives several values. Add --multirun to run each, or write a list as [a,b].")


def _in_hydras_grammar(value: Any, key: str) -> str:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, str):
        is_word = re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII) and Override("", "key", value).value() == value
        return value if is_word else quoted(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(_in_hydras_grammar(item, key) for item in value)}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{_in_hydras_grammar(item, key)}' for name, item in value.items())}}}"
    raise UserError(f"{key} was given a {type(value).__name__}. A config holds text, numbers, lists and dicts.")
