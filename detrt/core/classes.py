"""Which of a model's labels are real classes, and which of them a user's name or id means."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from detrt.core.errors import DetrtError
from detrt.core.manifest import is_unnamed

_SPACING = re.compile(r"(?<!\d) | (?!\d)|(?<=[^\W\d])-(?=[^\W\d])")
_EMPTY_SLOT = re.compile(r"\W*(n/a|back.?ground|bg|no.?object|背景|∅)\W*")

# COCO numbers 91 classes, but has boxes of only 80. Some checkpoints name the others all the same.
_COCO_LANDMARKS = {1: "person", 13: "stop sign", 27: "backpack", 67: "dining table", 90: "toothbrush"}
_COCO_GAPS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)

# Words that mean a common class, and are not spelt like it.
_SYNONYMS = {
    "person": "people human humans pedestrian pedestrians man men woman women child children",
    "bicycle": "bike bikes",
    "motorcycle": "motorbike",
    "airplane": "aeroplane plane",
    "car": "vehicle vehicles automobile",
    "truck": "lorry",
    "couch": "sofa",
    "tv": "television tvmonitor monitor",
    "cellphone": "phone mobile smartphone",
    "refrigerator": "fridge",
    "mouse": "mice",
    "knife": "knives",
}
_LEAST_LIKENESS = 0.75  # of a misspelling; at difflib's default, "hat" is a "cat"


def name_key(name: str) -> str:
    """The same for names that differ only in case or spacing: "Hot dog", "hot_dog" and "hotdog". 1_12 is not 11_2."""
    words = unicodedata.normalize("NFC", name).casefold().replace("_", " ").split()
    return _SPACING.sub("", " ".join(words)) or name


def learnt_classes(labels: Sequence[str]) -> dict[int, str]:
    """The labels by id, without the slots that no detection can have: the background and the gaps in the numbering."""
    keys = dict(enumerate(map(name_key, labels)))
    is_coco = all(keys.get(index) == name_key(name) for index, name in _COCO_LANDMARKS.items())
    gaps = _COCO_GAPS if is_coco else ()
    return {index: labels[index] for index, key in keys.items() if index not in gaps and not _EMPTY_SLOT.fullmatch(key)}


def class_mask(wanted: Iterable[str | int], labels: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each label is among the `wanted` names and ids. One that the model cannot detect is an error."""
    learnt = learnt_classes(labels)
    mask = np.zeros(len(labels), bool)
    for item in wanted:
        slots = _slots_of(item, labels)
        if not slots:
            raise DetrtError(f"The model has no class {item!r}. {_advice(str(item), learnt)}")
        learnt_slots = slots & learnt.keys()
        if not learnt_slots:
            raise DetrtError(
                f"The model never learnt class {item!r}: it is an unused slot, so it would never be found. "
                f"{_listing(learnt)}"
            )
        mask[list(learnt_slots)] = True
    if not mask.any():
        raise DetrtError("--classes is empty, so nothing would be found. Name a class, or leave it out.")
    return mask


def _slots_of(item: str | int, labels: Sequence[str]) -> set[int]:
    """The class ids that `item` means. Text is a name if the model has that name, and otherwise may be an id."""
    key = name_key(str(item))
    named = {index for index, label in enumerate(labels) if name_key(label) == key}
    if named and isinstance(item, str):
        return named
    return {int(key)} if key.isdecimal() and int(key) < len(labels) else set()


def _advice(text: str, learnt: dict[int, str]) -> str:
    key = name_key(text)
    names = {name_key(name): name for name in learnt.values()}
    synonyms = [name for name, words in _SYNONYMS.items() if key in words.split() and name in names]
    last_words = [name for name, label in names.items() if key == name_key(label.rpartition(" ")[2])]
    guesses = synonyms or last_words or difflib.get_close_matches(key, names, 1, _LEAST_LIKENESS)
    advice = f"Did you mean {names[guesses[0]]!r}?" if guesses else _listing(learnt)
    if all(map(is_unnamed, learnt.values())):
        advice += " To name its classes, export it with --labels FILE."
    return advice


def _listing(learnt: dict[int, str]) -> str:
    return f"It has: {', '.join(f'{name} ({index})' for index, name in learnt.items())}."
