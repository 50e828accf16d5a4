"""Dataclass fields as options, whose values come from the command line, a YAML file or Python."""

import math
import os
from contextlib import suppress
from dataclasses import field
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from zoo.errors import OptionError


def option(default: Any, about: str, *, low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """Numbers lie from `low` to `high`. A `free` option may change when a run is resumed."""
    return field(default_factory=lambda: default, metadata={"about": about, "range": (low, high), "free": free})


def described(settings: Any, name: str) -> Any:
    """An option's metadata. A subclass may change the default without repeating it."""
    declared = (getattr(kind, "__dataclass_fields__", {}).get(name) for kind in settings.__mro__)
    return next(found.metadata for found in declared if found is not None and found.metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def required(kind: Any) -> Any:
    """X, of `X | None`."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def converted(settings: Any, name: str, value: Any) -> Any:
    """A value as its option's type, within its range."""
    kind = settings.__dataclass_fields__[name].type
    if value is None and kind != required(kind):
        return None
    try:
        return _converted(value, required(kind), *described(settings, name)["range"])
    except ValueError as error:
        raise OptionError(f"{flag(name)} is {value!r:.60}, but must be {error}") from None


def _converted(value: Any, kind: Any, low: float, high: float) -> Any:
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_converted(item, get_args(kind)[0], low, high) for item in items)
    if get_origin(kind) is Literal:
        return _insist(value in get_args(kind), value, f"one of {', '.join(get_args(kind))}")
    if get_origin(kind) is dict:
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value) if isinstance(value, str) else value
        _insist(isinstance(value, dict), value, "a mapping, such as '{depth: 4, dim: 128}'")
        return {str(name): _number(item) for name, item in value.items()}
    if kind is bool:
        return _insist(isinstance(value, bool), value, "true or false")
    if kind is str:
        return _insist(isinstance(value, str | os.PathLike), str(value), "text")
    number = _number(value)
    fits = type(number) in (int, float) and low <= number <= high and abs(number) < 2**63
    bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    _insist(fits and (kind is float or number % 1 == 0), number, f"a {'whole ' * (kind is int)}number {bounds}")
    return kind(number)


def _number(value: Any) -> Any:
    """YAML reads 3e-4 as text."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _insist(holds: bool, value: Any, expected: str) -> Any:
    if not holds:
        raise ValueError(expected)
    return value
