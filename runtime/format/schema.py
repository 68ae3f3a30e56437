"""Turns dataclasses into JSON and back. Their annotations are the schema, and the way back is strict.

A dataclass is an object with one key for each field. In a union of several, it also has the key "type", which holds
the name that `stored_as` gave it.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

from texelc.runtime.sizes import formulas
from texelc.runtime.sizes.dim import Dim

T = TypeVar("T")

_NAMES = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}


class Invalid(Exception):
    """What is wrong with a document. The reader adds which file it is."""


_stored_names: dict[type, str] = {}


def stored_as(name: str) -> Callable[[type[T]], type[T]]:
    """Gives a dataclass its name in files, which stays the same whatever the class is called."""

    def register(cls: type[T]) -> type[T]:
        _stored_names[cls] = name
        return cls

    return register


def parse(text: str | bytes, format: str, version: int) -> dict[str, Any]:
    """Parses a JSON object that names its format, and a version no newer than `version`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != format:
        raise Invalid(f'it does not declare "format": "{format}"')
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise Invalid("it has no valid version")
    if found > version:
        raise Invalid(f"it has format version {found}, and this texelc reads up to {version}: upgrade texelc")
    return document


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    return {name: hint for name, hint in typing.get_type_hints(cls).items() if hint is not dataclasses.KW_ONLY}


@functools.cache
def _choices(hint: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, other than None."""
    union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return tuple(each for each in typing.get_args(hint) if each is not types.NoneType) if union else (hint,)


def encode(value: Any, hint: Any = None) -> Any:
    if isinstance(value, Dim):
        return value.text
    choices = _choices(hint)
    inner = typing.get_args(choices[0])
    if dataclasses.is_dataclass(value):
        cls: type = type(value)
        tag = {"type": _stored_names[cls]} if len(choices) > 1 else {}
        return tag | {name: encode(getattr(value, name), each) for name, each in _hints(cls).items()}
    if isinstance(value, Mapping):
        return {key: encode(value[key], inner[1] if inner else None) for key in sorted(value)}
    if isinstance(value, tuple | list):
        return [encode(item, inner[0] if inner else None) for item in value]
    return value.item() if hasattr(value, "item") else value


def decode(cls: type[T], data: Any, where: str) -> T:
    """Builds `cls` from parsed JSON. `where` names the place in error messages."""
    if not isinstance(data, dict):
        raise Invalid(f"{where} must be an object")
    hints = _hints(typing.cast(type, cls))
    if unknown := data.keys() - hints.keys():
        raise Invalid(f"{where} has the unknown field {min(unknown)!r:.60}")
    for field in dataclasses.fields(typing.cast(Any, cls)):
        if field.name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise Invalid(f"{where} lacks the field {field.name!r}")
    return cls(**{name: decode_as(hints[name], item, f"{where}.{name}") for name, item in data.items()})


def decode_as(hint: Any, data: Any, where: str) -> Any:
    """Does the work of `decode` for any annotation."""
    if type(data) is hint or hint is Any or (hint is float and type(data) in (int, bool)):
        return data
    if data is None and types.NoneType in typing.get_args(hint) and _choices(hint) != (hint,):
        return None
    choices = _choices(hint)
    if choices != (hint,):
        return _decode_union(choices, data, where)
    if dataclasses.is_dataclass(hint):
        return decode(typing.cast(type, hint), data, where)
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple and isinstance(data, list | tuple):
        return tuple(decode_as(inner[0], item, f"{where}[{index}]") for index, item in enumerate(data))
    if origin is Mapping and isinstance(data, dict):
        return {key: decode_as(inner[1], item, f"{where}.{key}") for key, item in data.items()}
    if origin is Literal and data in inner:
        return data
    wanted = {tuple: "a list", Mapping: "an object", Literal: f"one of {inner}"}.get(origin) or _NAMES[hint]
    raise Invalid(f"{where} must be {wanted}, not {type(data).__name__} {_brief(data)}")


def _decode_union(choices: tuple[Any, ...], data: Any, where: str) -> Any:
    if len(choices) == 1:
        return decode_as(choices[0], data, where)
    if type(data) in choices:
        return data
    if Dim in choices:
        return _decode_size(data, where)
    for choice in choices:
        if dataclasses.is_dataclass(choice) and isinstance(data, dict):
            cls = typing.cast(type, choice)
            if data.get("type") == _stored_names[cls]:
                return decode(cls, {key: item for key, item in data.items() if key != "type"}, where)
    raise Invalid(f"{where} must be one of {', '.join(_stored_names.get(each, each.__name__) for each in choices)}")


_parse_formula = functools.lru_cache(maxsize=1024)(formulas.parse)


def _decode_size(data: Any, where: str) -> int:
    if isinstance(data, str):
        with suppress(ValueError):
            return _parse_formula(data)
    raise Invalid(f"{where} must be an integer or a formula, not {type(data).__name__} {_brief(data)}")


def _brief(data: Any) -> str:
    return "" if isinstance(data, list | tuple | dict) else f"{data!r:.40}"
