"""Checks plain values against type annotations. OmegaConf can't: it has no `Literal["auto"] | int`."""

import dataclasses
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from trainer.messages import UserError, suggest

T = TypeVar("T")
_NAMES = {int: "N", float: "a number", str: "text", bool: "true, false", type(None): "null"}
LARGEST_INTEGER = 2**63 - 1  # for a key of the schema: torch and NumPy count no further


def build(schema: type[T], values: Any, prefix: str = "") -> T:
    """An instance of the dataclass `schema`, or an error that names the key at fault."""
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix[:-1]} is a group of keys. Set one of them: {', '.join(prefix + n for n in fields)}.")
    built = {}
    for name, value in values.items():
        if name not in fields:
            raise UserError(f"Unknown key {prefix}{name}. {suggest(f'{prefix}{name}', (prefix + n for n in fields))}")
        field = fields[name]
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            built[name] = build(field.type, value, f"{prefix}{name}.")
        else:
            built[name] = convert(value, field.type, prefix + name)
            _check_range(built[name], field.metadata, prefix + name)
    return schema(**built)


def convert(value: Any, annotation: Any, key: str) -> Any:
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise UserError(f"{key} is too large: it has more than {sys.float_info.max_10_exp} digits. Check the value.")
    choices = _choices(annotation)
    if isinstance(value, str) and str not in choices and int in choices and re.fullmatch(r"0\d{1,18}", value):
        return int(value)  # Hydra takes 010 for text.
    for choice in choices:
        try:
            return _as(value, choice, key)
        except TypeError:
            continue
    words = [word for choice in choices if typing.get_origin(choice) is Literal for word in typing.get_args(choice)]
    words += ["true", "false"] if bool in choices else []
    hint = suggest(value, words) if isinstance(value, str) else ""
    hint = f" {hint}" if hint.startswith("Did") else ""
    if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d{0,18})(\.\d*)?(e-?\d+)?|true|false", value):
        hint = " It is in quotes, which make it text."
    shown = spell(value) if len(spell(value)) < 80 else f"{spell(value)[:60]}..."
    raise UserError(f"{key}={shown} isn't valid.{hint} It takes: {describe(annotation)}.")


def takes_only_text(annotation: Any) -> bool:
    """Whether it is text or a list of it, so that a value which looks like a number is a name."""
    if typing.get_origin(annotation) in (tuple, list, typing.Union, types.UnionType):
        parts = [part for part in typing.get_args(annotation) if part not in (..., type(None))]
        return bool(parts) and all(map(takes_only_text, parts))
    return annotation is str


def describe(annotation: Any) -> str:
    parts = []
    for choice in _choices(annotation):
        origin = typing.get_origin(choice)
        if origin is Literal:
            parts += [str(word) for word in typing.get_args(choice)]
        elif origin is tuple and typing.get_origin(item := typing.get_args(choice)[0]) is Literal:
            parts.append(f"a list of {describe(item)}")
        else:
            parts.append("a list" if origin in (tuple, list) else _NAMES.get(choice, "any value"))
    return ", ".join(parts)


def spell(value: Any) -> str:
    """A value as it is typed in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def walk(schema: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """The documented keys of a schema, by dotted name."""
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            yield from walk(field.type, f"{prefix}{field.name}.")
        elif field.metadata:
            yield prefix + field.name, field


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def _choices(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _as(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
    if origin is Literal:
        if value in arguments:
            return value
    elif origin in (tuple, list):
        single = number or (isinstance(value, str) and arguments[:1] and _is_text(arguments[0]))
        if isinstance(value, list | tuple) or single:
            inner = arguments[0] if len(set(arguments) - {...}) == 1 else Any
            return origin(convert(item, inner, key) for item in ([value] if single else value))
    elif kind not in _NAMES:
        return value
    elif number and (kind in (float, str) or (kind is int and value == int(value))):
        return kind(value)
    elif type(value) is kind and kind is not float:
        return value
    raise TypeError


def _is_text(kind: Any) -> bool:
    return kind is str or typing.get_origin(kind) is Literal


def _check_range(value: Any, limits: Mapping[str, Any], key: str) -> None:
    least, most = limits.get("least"), limits.get("most")
    for item in value if isinstance(value, tuple) else [value]:
        if isinstance(item, int) and most is None and item > LARGEST_INTEGER:
            most = LARGEST_INTEGER
        if isinstance(item, int | float) and least is not None and item < least:
            raise UserError(f"{key}={spell(value)} is too small. It must be at least {least}.")
        if isinstance(item, int | float) and most is not None and item > most:
            raise UserError(f"{key}={spell(value)} is too large. It must be at most {most}.")
