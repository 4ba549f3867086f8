"""Holds a value to the type that its option is declared with. This module imports nothing slow."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_TITLES = {bool: "True or False", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_PLURALS = {int: "whole numbers", float: "numbers", str: "names", Any: "values"}


def as_kind(value: Any, kind: Any) -> Any:
    """`value` as plain Python of that type: numpy's values are converted, and so is 640.0. Raises TypeError."""
    if kind is Any:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    origin = get_origin(kind)
    if origin in (Union, UnionType):
        for alternative in get_args(kind):
            with suppress(TypeError):
                return as_kind(value, alternative)
    elif origin is Literal:
        if any(type(value) is type(choice) and value == choice for choice in get_args(kind)):
            return value
    elif origin is Mapping:
        if isinstance(value, Mapping):
            return value
    elif origin:
        return _as_items(value, kind)
    else:
        return _as_single(value, kind)
    raise TypeError(kind)


def _as_items(value: Any, kind: Any) -> Any:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(kind)
    kinds = get_args(kind)
    items = [as_kind(item, kinds[0]) for item in value]
    is_fixed = get_origin(kind) is tuple
    if is_fixed and len(items) != len(kinds):
        raise TypeError(kind)
    return tuple(items) if is_fixed or isinstance(value, tuple) else items


def _as_single(value: Any, kind: type) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    is_whole = is_number and (isinstance(value, Integral) or float(value).is_integer())
    if kind is bool and value in (True, False):
        return bool(value)
    if kind is int and is_whole:
        return int(value)
    if kind is float and is_number:
        return value
    if kind is Path and isinstance(value, os.PathLike):
        return Path(value)
    if kind is Path and is_whole:  # a camera's index
        return str(int(value))
    if kind in (str, NoneType) and isinstance(value, kind):
        return value
    raise TypeError(kind)


def title_of(kind: Any) -> str:
    """What a message calls the values of that type."""
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin in (Union, UnionType):
        unsaid = (NoneType, str) if Path in parts else (NoneType,)
        return " or ".join(dict.fromkeys(title_of(part) for part in parts if part not in unsaid))
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin is tuple:
        return "a pair (width, height)"
    if origin is Mapping:
        return "a dictionary"
    if origin:
        return f"a list of {_PLURALS.get(parts[0], 'those')}"
    return _TITLES[kind]
