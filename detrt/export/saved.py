"""The settings and class names that training code saves beside its weights. No PyTorch here."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detrt.core.canvas import MAX_CANVAS_SIDE, STRIDE

# In the configuration that `detrt finetune` saves.
LABELS_KEY = "detrt_labels"
OWN_ARCHITECTURE_KEY = "detrt_own_architecture"
STRETCH_KEY = "detrt_stretch"

# A size that may be the model's, or only that of a data loader whose frames the model scaled again.
IMAGE_SIZE_KEY = "detrt_image_size"

_CONFIGURATIONS = ("args", "hyper_parameters", "config")
_MAX_DEPTH = 6

# These mean one thing wherever they stand, so they are looked for at any depth.
_SIZES = {
    "min_size": r"min_size(_test)?|short(est)?_(side|edge)",
    "max_size": r"max_size(_test)?|long(est)?_(side|edge)",
    IMAGE_SIZE_KEY: r"(img|image|input)_?(size|sz)|resize(_to)?",
}
_NORMALISATION = r"image_(mean|std)"
_NAMES = (
    r"(class|label|category)?_?names|classes|labels|categories|(class|label)(es|s)?_?(dict|map|mapping|list)"
    r"|(id|idx|index)(2|_to_)(label|class|name)|(label|class|name)(2|_to_)(id|idx|index)"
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


def settings_in(content: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """The plain values at the top and in the usual configurations.

    Sizes, the normalisation, and keys that match a pattern in `arguments` are taken from any depth.
    """
    wanted_anywhere = "|".join([_NORMALISATION, *arguments])
    usual: dict[str, Any] = {}
    deep: dict[str, Any] = {}
    for keys, entry in _entries(content):
        value = _plain(entry)
        if value is None:
            continue
        *tables, key = keys
        if all(table in _CONFIGURATIONS for table in tables):
            usual[key] = value
        if re.fullmatch(wanted_anywhere, key.lower()):
            deep.setdefault(key.lower(), value)
        is_for_inference = re.search(r"(\b|_)(test|val|eval|infer)", " ".join(keys).lower())
        for name, pattern in _SIZES.items():
            is_this_size = re.fullmatch(pattern, key.lower()) and _is_size(value)
            if is_this_size and (is_for_inference or name not in deep):
                deep[name] = value
    if "min_size" not in deep:  # alone, it may be the size of anything
        deep.pop("max_size", None)
    return deep | usual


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
        if names:
            found[f"{'.'.join(keys)} in {source}"] = names
    return found
