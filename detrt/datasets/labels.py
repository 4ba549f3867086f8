"""Class names that the user supplies, and how they map to a model's class ids."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.manifest import is_unnamed, reading
from detrt.datasets.label_text import IGNORED, parse_labels

log = logging.getLogger(__name__)

Labels = Sequence[str] | Mapping[int, str]  # in the order of the ids, or by the data set's ids

_NOT_A_CLASS = re.compile(r"[\W_]*(back.?ground|bg|no.?object|背景|∅)[\W_]*", re.IGNORECASE)
_NAMES_FILES = (
    "{stem}.names",
    "labels.txt",
    "classes.txt",
    "classes.names",
    "obj.names",
    "labels.json",
    "classes.json",
)
_COCO_CLASSES = 80
_COCO_SLOTS = 91


def read_labels(path: Path) -> Labels:
    """A text file with one name per line, or JSON: a COCO file, a Hub config, a list or a table."""
    require_file(path)
    if path.suffix.lower() == ".json":
        with reading(path, "Labels in JSON are a COCO file, a config.json, a list of names, or names by id."):
            return _from_json(json.loads(path.read_bytes()))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DetrtError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class name per line.") from error
    return parse_labels(text, path)


def given_labels(labels: Labels | str | Path | None) -> Any:
    """Reads them if they are a file. The word coco stays as it is."""
    return read_labels(Path(labels)) if isinstance(labels, str | Path) and labels != "coco" else labels


def _by_id(given: Labels) -> dict[int, str]:
    pairs: list[Any]
    if isinstance(given, Mapping):
        pairs = [pair for pair in given.items() if IGNORED not in pair]
    else:
        pairs = list(enumerate(name for name in given if name != IGNORED))
    has_ids_first = all(str(key).isdecimal() for key, _ in pairs)
    if pairs and (isinstance(pairs[0][1], int) or not has_ids_first):  # from name to id
        pairs = [pair[::-1] for pair in pairs]
    if not all(str(key).isdecimal() and isinstance(name, str) and name.strip() for key, name in pairs):
        raise DetrtError("Each label must be a name that is not empty, and each id a whole number from 0.")
    return dict(sorted((int(key), name.strip()) for key, name in pairs))


def _from_json(data: Any) -> Labels:
    if isinstance(data, list):
        return data
    if "categories" not in data:
        return dict(data.get("id2label") or data.get("label2id", data))
    names = {int(category["id"]): category["name"] for category in data["categories"]}
    # Roboflow lists the data set itself as category 0, with no boxes. It holds the background's place.
    parents = {category.get("supercategory") for category in data["categories"] if category["id"]}
    zero_is_the_parent = 0 in names and parents == {names[0]}
    if zero_is_the_parent and all(box["category_id"] != 0 for box in data.get("annotations", ())):
        names[0] = "background"
    return names


def fit_labels(given: Labels, classes: int, has_background: bool) -> tuple[str, ...]:
    """One name per class id. Ids that have none keep a number."""
    background = ("background",) if has_background else ()
    real = classes - len(background)
    by_id = _by_id(given)
    if len(by_id) > classes and _NOT_A_CLASS.fullmatch(by_id[max(by_id)]):  # DETR's last slot never leaves the graph
        del by_id[max(by_id)]
    zero_is_empty = bool(_NOT_A_CLASS.fullmatch(by_id.get(0, ""))) or by_id.get(0) == "N/A"
    things = [name for index, name in by_id.items() if index or not zero_is_empty]
    if stray := next(filter(_NOT_A_CLASS.fullmatch, things), None):
        raise DetrtError(
            f"The label {stray!r} would name a real class of the model. Leave it out, and list every class."
        )

    if len(things) == real:
        return (*background, *things)
    spares_background = zero_is_empty or 0 not in by_id or not has_background
    # A head is often left larger than its data needs. But COCO's 80 names in a row do not name its 91 slots.
    is_packed_coco = (len(things), classes) == (_COCO_CLASSES, _COCO_SLOTS) and max(by_id) <= _COCO_CLASSES
    may_leave_rows = isinstance(given, Mapping) and not is_packed_coco
    last_id = max(by_id, default=-1)
    ids_fit = last_id == classes - 1 or (last_id < classes and may_leave_rows)
    if things and spares_background and ids_fit:
        if has_background:
            by_id[0] = "background"
        return tuple(by_id.get(index, f"class_{index}") for index in range(classes))
    ids = f" with ids {min(by_id)} to {max(by_id)}" if by_id and isinstance(given, Mapping) else ""
    raise DetrtError(
        f"{len(things)} class names{ids} were given, but the model has {real} classes"
        f"{' besides the background, which is id 0' if has_background else ''}. "
        "Give one name per class and nothing else, in the order of their ids; in a text file, one per line. "
        "If the model has rows to spare, number the lines, as in 1: person."
    )


def has_names(labels: Sequence[str]) -> bool:
    return not all(is_unnamed(label) or label == "background" for label in labels)


def named_by_checkpoint(
    labels: Sequence[str], saved_names: Mapping[str, Any], checkpoint: Path, has_background: bool
) -> Sequence[str]:
    """The first names that fit the model, of those in the checkpoint and in the usual files beside it."""
    files = [checkpoint.with_name(name.format(stem=checkpoint.stem)) for name in _NAMES_FILES]
    beside = {str(file): file for file in files if file.is_file()}
    for place, names in {**saved_names, **beside}.items():
        try:
            fitted = fit_labels(given_labels(names), len(labels), has_background)
        except DetrtError as error:
            log.info("The classes are not named after %s. %s", place, error)
            continue
        if has_names(fitted):
            log.info("Naming the classes after %s.", place)
            return fitted
    return labels


def named_by_data(labels: Sequence[str], data: Path, has_background: bool) -> Sequence[str]:
    """The categories of a COCO file, for a model whose classes have no names, if they fit."""
    if not has_names(labels):
        with suppress(DetrtError):  # the data may have more categories than the model
            return fit_labels(read_labels(data), len(labels), has_background)
    return labels
