"""How an option is declared: once, as a field of an `Options` class, with its type, default, range and help.

    frames: Annotated[int, Option("N", "The most frames to sample.", between(1, 4096))] = 256

The command line, the Python API and TOML files all take it from there. This module imports nothing slow.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.core.kinds import as_kind, title_of
from detrt.core.masking import remember_login

File = str | Path
Paths = File | Iterable[File]

Group = TypeVar("Group", bound="Options")


def as_list(given: Paths) -> list[File]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


@dataclass(frozen=True)
class Allowed:
    """The values that an option may have."""

    accepts: Callable[[Any], bool]
    cure: str


def _all_numbers(value: Any, accepts: Callable[[float], bool]) -> bool:
    """Whether `value` is an accepted number, or lists only such numbers, at any depth."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return accepts(float(value))
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        return False
    items = list(value)
    return bool(items) and all(_all_numbers(item, accepts) for item in items)


def between(low: float, high: float, why: str = "") -> Allowed:
    cure = f"Keep it between {low} and {high}{f', which is {why}' if why else ''}."
    return Allowed(lambda value: _all_numbers(value, lambda number: low <= number <= high), cure)


def positive(at_most: float = math.inf) -> Allowed:
    def accepts(value: Any) -> bool:
        return isinstance(value, Real) and _all_numbers(
            value, lambda number: 0 < number <= at_most and number < math.inf
        )

    return Allowed(accepts, f"Give a number above 0{f', up to {at_most}' if at_most < math.inf else ''}.")


def one_of(*choices: object) -> Allowed:
    *others, last = map(str, choices)
    return Allowed(lambda value: value in choices, f"Choose {', '.join(others)} or {last}.")


@dataclass(frozen=True)
class Option:
    """What an option's type and default do not say."""

    metavar: str  # stands for the value in help. A switch has none
    help: str
    allowed: Allowed | None = None
    parse: Callable[[str], Any] | None = None  # for a value given as text. Its ValueError says how to write one
    flags: tuple[str, ...] = ()  # if they are not the field's name with dashes
    repeated: bool = False  # on the command line
    positional: bool = False  # on the command line


@dataclass(frozen=True)
class Declared:
    """One field of an `Options` class."""

    name: str
    type: Any
    default: Any  # MISSING if it is required
    option: Option

    @property
    def flags(self) -> tuple[str, ...]:
        return self.option.flags or (flag(self.name),)

    @property
    def help(self) -> str:
        """With the default, where that is a number or a word."""
        has_default = isinstance(self.default, int | float | str) and not isinstance(self.default, bool)
        return f"{self.option.help} Default: {show(self.default)}." if has_default else self.option.help

    def checked(self, value: Any) -> Any:
        """`value` as the program takes it. None stands for the default."""
        if value is None and self.default is not MISSING:
            return self.default
        if isinstance(value, Iterator):  # such as a glob, which could be read only once
            value = list(value)
        if isinstance(value, str):
            remember_login(value)
            value = self._parsed(value)
        value = self._typed(value)
        allowed = self.option.allowed
        if allowed and not allowed.accepts(value):
            raise DetrtError(f"{self.flags[0]} is {show(value)}. {allowed.cure}")
        return value

    def _typed(self, value: Any) -> Any:
        try:
            return as_kind(value, self.type)
        except TypeError:
            cure = f" {self.option.allowed.cure}" if self.option.allowed else ""
            raise DetrtError(f"{self.flags[0]} is {value!r}, not {title_of(self.type)}.{cure}") from None

    def _parsed(self, text: str) -> Any:
        try:
            return self.option.parse(text) if self.option.parse else text
        except ValueError as error:
            raise DetrtError(f"{self.flags[0]} is {text}. {error}") from None


def declared(group: type["Options"]) -> dict[str, Declared]:
    """Its options by name: its own first, and then those of its bases."""
    by_name = {field.name: field for field in fields(group)}
    found = {}
    for base in group.__mro__:
        for name in inspect.get_annotations(base):
            annotation: Any = by_name[name].type if name in by_name else None
            if hasattr(annotation, "__metadata__"):
                found[name] = Declared(name, annotation.__origin__, by_name[name].default, annotation.__metadata__[0])
    return found


@dataclass(frozen=True)
class Options:
    """A group of options. Making one parses and checks each value."""

    def __post_init__(self) -> None:
        for name, each in declared(type(self)).items():
            object.__setattr__(self, name, each.checked(getattr(self, name)))

    def given(self, *groups: type["Options"]) -> dict[str, Any]:
        """The values that are not their defaults: of these `groups`, which are among its bases, or else of all."""
        values = {}
        for group in groups or [type(self)]:
            for name, each in declared(group).items():
                value = getattr(self, name)
                if value is not None and (each.default is None or value != each.default):
                    values[name] = value
        return values

    def part(self, group: type[Group]) -> Group:
        """Only the options of one of its bases."""
        return group(**self.given(group))


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def show(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if isinstance(value, float):
        return f"{value:g}" if value.is_integer() else str(value)
    if not isinstance(value, list | tuple):
        return str(value)
    has_levels = bool(value) and isinstance(value[0], list | tuple)
    return ("/" if has_levels else ",").join(map(show, value))


def as_flags(settings: Mapping[str, Any]) -> str:
    """Flags and their values, as on a command line."""
    words = []
    for name, value in settings.items():
        if value is True:
            words.append(flag(name))
        elif name == "stretch":
            words.append(f"{flag(name)} {value[0]}x{value[1]}")
        else:
            words.append(f"{flag(name)} {show(value)}")
    return " ".join(words)


def parse_size(text: str) -> Size:
    if not (sides := re.fullmatch(r"\s*(\d{1,6})\s*[xX×]\s*(\d{1,6})\s*", text)):
        raise ValueError("Write it as WIDTHxHEIGHT, such as 1280x720.")
    return int(sides[1]), int(sides[2])


def parse_numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError("Write numbers with commas between them, such as 0.5,1,2.") from None


def parse_words(text: str) -> list[str]:
    if "://" in text:  # in pieces, its password could not be masked
        raise ValueError("Give names with commas between them, not a URL.")
    return [word.strip() for word in text.strip(", ").split(",")]


def numbers(count: int, allowed: Allowed, cure: str) -> Allowed:
    """Exactly `count` numbers, each of them `allowed`."""

    def accepts(value: Sequence[Any]) -> bool:
        return allowed.accepts(value) and not isinstance(value, Real) and len(value) == count

    return Allowed(accepts, f"{cure} {allowed.cure}")
