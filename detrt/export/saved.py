"""The settings and class names that training code saves beside its weights. No PyTorch here."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from detrt.core.canvas import MAX_CANVAS_SIDE, STRIDE

# In the configuration that `detrt finetune` saves.
LABELS_KEY = "detrt_labels"
OWN_ARCHITECTURE_KEY = "detrt_own_architecture"
STRETCH_KEY = "detrt_stretch"
TEACHER_KEY = "detrt_teacher"  # this and the next are a student's
FOOTAGE_KEY = "detrt_footage"
STUDENT_KEY = "detrt_student"  # only `distill` writes it, where `finetune` passes the footage on

# A size that may be the model's, or only that of a data loader whose frames the model scaled again.
IMAGE_SIZE_KEY = "detrt_image_size"
# A `min_size` in a table that may be about something else, such as the smallest object to keep.
STRAY_SIZE_KEY = "detrt_stray_size"

_CONFIGURATIONS = ("args", "hyper_parameters", "config")
_MAX_DEPTH = 6

_WORDS = {"true": True, "True": True, "false": False, "False": False, "None": None, "null": None}

# Tables whose `min_size` is a frame's: always, and if a `max_size` stands beside it.
_ABOUT_THE_MODEL = r"config|cfg|args|param|model|detector|rcnn|input|transform|resize|preprocess"
_ABOUT_A_PHASE = r"train|test|val|infer|data"

# These are looked for at any depth.
_SHORT_SIDE = r"min_size(_test)?|short(est)?_(side|edge)"
_LONG_SIDE = r"max_size(_test)?|long(est)?_(side|edge)"
_IMAGE_SIZE = r"(img|image|input)_?(size|sz)|resize(_to)?"
_NORMALISATION = r"image_(mean|std)"
_NAME_TO_ID = r"(label|class|name)(2|_to_)(id|idx|index)"
_NAMES = (
    r"(class|label|category)?_?names|classes|labels|categories|(class|label)(es|s)?_?(dict|map|mapping|list)"
    rf"|(id|idx|index)(2|_to_)(label|class|name)|{_NAME_TO_ID}"
)


def _opened(value: Any) -> Any:
    """An object as the table, list or value that it stands for. OmegaConf keeps those in `_content` and `_val`."""
    attributes = getattr(value, "__dict__", {})
    for name in "_content", "_val":
        if name in attributes:
            return attributes[name]
    is_plain_already = isinstance(value, Mapping | list | tuple | type) or not attributes
    return value if is_plain_already else attributes


def _plain(value: Any, depth: int = 3) -> Any:
    """A number, a text, or lists of those; None for anything else."""
    value = _opened(value)
    if isinstance(value, list | tuple) and depth:
        items = [_plain(item, depth - 1) for item in value]
        return None if None in items else items
    return value if isinstance(value, bool | int | float | str) else None


def _entries(content: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in the nested tables, shallow ones first, with the keys that lead to it."""
    waiting: deque[tuple[tuple[str, ...], Any]] = deque([((), content)])
    seen = set()
    while waiting:
        keys, table = waiting.popleft()
        table = _opened(table)
        if not isinstance(table, Mapping) or id(table) in seen or len(keys) == _MAX_DEPTH:
            continue
        seen.add(id(table))
        for key, value in table.items():
            if isinstance(key, str) and not key.startswith(("_", "backbone_config")):
                yield (*keys, key), value
                waiting.append(((*keys, key), value))


def _is_size(value: Any) -> bool:
    sides = value if isinstance(value, list) else [value]
    return bool(sides) and all(type(side) is int and STRIDE <= side <= MAX_CANVAS_SIDE for side in sides)


def _from_text(value: Any) -> Any:
    """A switch or a number that was saved as text, as INI files and experiment trackers do."""
    if not isinstance(value, str):
        return value
    for kind in int, float:
        with suppress(ValueError):
            return kind(value)
    return _WORDS.get(value, value)


_Sizes = Mapping[tuple[str, ...], Any]  # by the keys that lead to each, in lower case; shallow ones first


def _best(sizes: _Sizes, pattern: str) -> tuple[str, ...] | None:
    """Of the sizes whose own key matches, the first that is for inference, or else the first."""
    matching = [keys for keys in sizes if re.fullmatch(pattern, keys[-1])]
    for_inference = [keys for keys in matching if re.search(r"(\b|_)(test|val|eval|infer)", " ".join(keys))]
    return next(iter(for_inference or matching), None)


def _is_stray(keys: tuple[str, ...], sizes: _Sizes) -> bool:
    """Whether it is a bare `min_size` or `max_size` that may limit something other than a frame."""
    *tables, key = keys
    if key not in ("min_size", "max_size") or not tables or re.search(_ABOUT_THE_MODEL, tables[-1]):
        return False
    is_pair = (*tables, "min_size") in sizes and (*tables, "max_size") in sizes
    return not (is_pair and re.search(_ABOUT_A_PHASE, tables[-1]))


def _last(size: Any) -> Any:
    """Training may draw from several sizes, and torchvision tests with the last."""
    return size[-1] if isinstance(size, list) else size


def _frame_sizes(sizes: _Sizes) -> dict[str, Any]:
    trusted = {keys: size for keys, size in sizes.items() if not _is_stray(keys, sizes)}
    found = {}
    if image_size := _best(sizes, _IMAGE_SIZE):
        found[IMAGE_SIZE_KEY] = sizes[image_size]
    if short_side := _best(trusted, _SHORT_SIDE):
        found["min_size"] = _last(sizes[short_side])
        if long_side := _best(trusted, _LONG_SIDE):  # alone, it may be the size of anything
            found["max_size"] = _last(sizes[long_side])
    elif stray := _best(sizes, _SHORT_SIDE):
        found[STRAY_SIZE_KEY] = _last(sizes[stray])
    return found


def settings_in(content: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """The plain values at the top and in the usual configurations.

    Sizes, the normalisation, and keys that match a pattern in `arguments` are taken from any depth.
    """
    wanted_anywhere = "|".join([_NORMALISATION, *arguments])
    usual: dict[str, Any] = {}
    deep: dict[str, Any] = {}
    sizes = {}
    for keys, entry in _entries(content):
        value = _from_text(_plain(entry))
        if value is None:
            continue
        *tables, key = keys
        if all(table in _CONFIGURATIONS for table in tables):
            usual[key] = value
        if re.fullmatch(wanted_anywhere, key.lower()):
            deep.setdefault(key.lower(), value)
        if _is_size(value):
            sizes[tuple(map(str.lower, keys))] = value
    return deep | usual | _frame_sizes(sizes)


def _as_names(entry: Any) -> Any:
    """A list of names, or a table of names and ids; None for anything else."""
    entry = _opened(entry)
    if isinstance(entry, Mapping):
        table = {key: _plain(value) for key, value in entry.items()}
        return table if all(isinstance(value, int | str) for value in table.values()) else None
    if not isinstance(entry, list | tuple):
        return None
    items = [_opened(item) for item in entry]
    if all(isinstance(item, Mapping) and {"id", "name"} <= item.keys() for item in items):  # COCO's categories
        return {str(_plain(item["id"])): _plain(item["name"]) for item in items}
    return items if all(isinstance(item, str) for item in items) else None


def names_in(content: Any, source: str) -> dict[str, Any]:
    """Whatever looks like class names, by where it stands."""
    found = {}
    for keys, entry in _entries(content):
        names = _as_names(entry) if re.fullmatch(_NAMES, keys[-1].lower()) else None
        if isinstance(names, dict) and re.fullmatch(_NAME_TO_ID, keys[-1].lower()):  # JSON may hold the ids as text
            names = {name: _from_text(index) for name, index in names.items()}
        if names:
            found[f"{'.'.join(keys)} in {source}"] = names
    return found
