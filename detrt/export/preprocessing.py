"""Finds how a model was trained to get its frames, by trying the usual ways on a few labelled images.

Each candidate is a set of flags, and the model is loaded with them. So what is tried is what is exported.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from detrt.core.canvas import Size, round_canvas
from detrt.core.detections import Detections, size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import UNREAD_CALL
from detrt.core.options import as_flags, show
from detrt.core.progress import Pace
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import evenly
from detrt.evaluation.checks import CheckFailedError, quietly
from detrt.evaluation.precision import Scored, difference
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel

log = logging.getLogger(__name__)

Flags = dict[str, Any]  # keywords of `export_onnx`

NEAR_ZERO_AP = 2.0


class _Heat(NamedTuple):
    """One round of thinning out the candidates."""

    images: int
    share: float  # of the incumbent's AP, which a candidate must reach
    kept: int  # how many go on


_HEATS = (_Heat(images=4, share=0.7, kept=4), _Heat(images=10, share=0.95, kept=2))
_DECIDING_IMAGES = 24
_MOST_IMAGES = 72  # for a lead that may still be luck
_NO_DIFFERENCE_AP = 0.25
_SEVERAL_OBJECTS = 3
_ROUNDS = 3
_MIN_GAIN_AP = 2.0
_MIN_GAIN_SHARE = 0.1
_MIN_IMAGES_FOR_INTERVAL = 8  # with fewer, the AP must double
_SIDES = (160, 224, 320, 416, 512, 640, 800, 1024)
_SECONDS_BETWEEN_REPORTS = 20

_VALUES: list[Flags] = [
    {"normalise": "twice"},
    {"normalise": "none"},
    {"pixel_range": 255},
    {"normalise": "none", "pixel_range": 255},
    {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
]


@dataclass(frozen=True)
class Doubt:
    """One thing that training may have done otherwise than was assumed."""

    answers: list[Flags]
    replaces: tuple[str, ...] = ()  # the flags of another doubt that an answer makes pointless

    @property
    def flags(self) -> set[str]:
        return {name for answer in self.answers for name in answer}


def _without(flags: Flags, names: Sequence[str] | set[str]) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}


def _answers(values_by_option: Mapping[str, Sequence[Any]]) -> list[list[Flags]]:
    """For each option, the flags that give it each of its values."""
    return [[{name: value} for value in values] for name, values in values_by_option.items()]


def _open_doubt(loaded: "LoadedModel", answers: list[Flags], replaces: tuple[str, ...] = ()) -> Doubt:
    """With only those answers that the flags and the model leave open."""
    return Doubt([answer for answer in answers if answer and answer.keys() <= loaded.open_settings], replaces)


def _doubts(loaded: "LoadedModel", given: Flags) -> list[Doubt]:
    """Those that are open, the most harmful first."""
    doubt = partial(_open_doubt, loaded)
    values = _VALUES if given.get("normalise") is None else [{"pixel_range": 255}]
    side = loaded.resize.short_side
    is_size_open = "short_side" in loaded.open_settings or "stretch" in loaded.assumed
    sides = _SIDES if is_size_open else (side,)
    doubts = [
        doubt([{"weights_key": key} for key in loaded.other_models]),
        *map(doubt, _answers(loaded.major_doubts)),
        doubt(values),
        doubt([{"short_side": other} for other in sides if other != side]),
        doubt([{"stretch": (other, other)} for other in sides], replaces=("short_side",)),
        doubt([{"channel_order": "bgr"}]),
        *map(doubt, _answers(loaded.minor_doubts)),
        doubt([{"eps": 0.0}]),
    ]
    return [each for each in doubts if each.answers]


def _combinations(loaded: "LoadedModel") -> Doubt:
    """For a model with several faults, of which mending any one gains nothing."""
    values: list[Flags] = [{}, *_VALUES]
    majors = [[{}, *answers] for answers in _answers(loaded.major_doubts)]
    sizes: list[Flags] = [{"short_side": 224}, {"short_side": 416}] if "short_side" in loaded.open_settings else [{}]
    orders: list[Flags] = [{}, {"channel_order": "bgr"}]
    combined = [reduce(or_, parts) for parts in product(values, *majors, sizes, orders)]
    return _open_doubt(loaded, combined)


def _choose_images(dataset: Dataset, categories: Mapping[int, int]) -> list[Any]:
    """The ids of images that show the model's classes. Those with several objects, which tell the most, come first."""
    wanted = set(categories.values())
    objects = Counter(
        box["image_id"] for box in dataset.annotations if box["category_id"] in wanted and not box["iscrowd"]
    )
    images = evenly([image for image in dataset.images if objects[image]], _MOST_IMAGES)
    shuffled = [images[index] for index in np.random.default_rng(0).permutation(len(images))]
    deciding = sorted(shuffled[:_DECIDING_IMAGES], key=lambda image: objects[image] < _SEVERAL_OBJECTS)
    return deciding + shuffled[_DECIDING_IMAGES:]


class PreprocessingSearch:
    """Scores sets of flags on labelled images, and keeps the detections of each."""

    def __init__(
        self,
        load: Callable[[Flags], "LoadedModel"],
        dataset: Dataset,
        categories: Mapping[int, int],
        canvas: Size | None,
    ) -> None:
        self._load = load
        self._dataset = dataset
        self._categories = categories
        self._canvas = canvas
        self.images = _choose_images(dataset, categories)
        self._found: dict[str, list[Detections]] = {}  # by candidate, for the first of `images`
        self._pace = Pace(_SECONDS_BETWEEN_REPORTS)

    def _detect(self, flags: Flags, images: Sequence[Any]) -> list[Detections]:
        if self._pace.due():
            log.info("  trying %s", as_flags(flags) or "the assumed settings")
        try:
            with quietly():
                loaded = self._load(flags)
        except DetrtError as error:  # the model cannot take these
            log.debug("%s: %s", as_flags(flags), error)
            nothing = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))
            return [nothing] * len(images)
        found = []
        for image in images:
            frame = read_image(self._dataset.images[image])
            size = loaded.resize.fitted(size_of(frame), self._canvas or loaded.canvas_for(size_of(frame)))
            found.append(loaded.reference(frame, size, round_canvas(size)))
        return found

    def _scored(self, flags: Flags, count: int) -> Scored:
        images = self.images[:count]
        found = self._found.setdefault(repr(sorted(flags.items())), [])
        if len(found) < len(images):
            found += self._detect(flags, images[len(found) :])
        part = replace(self._dataset, images={image: self._dataset.images[image] for image in images})
        return Scored(part, self._categories, found[:count])

    def ap(self, flags: Flags, count: int = _DECIDING_IMAGES) -> float:
        """Classes count by their objects, since most have one or none in so few images."""
        scored = self._scored(flags, count)
        return float(scored.resampled(np.ones((1, scored.images)), weighted=True)[0])

    def _may_gain(self, candidate: Flags, incumbent: Flags, heat: _Heat) -> bool:
        ap = self.ap(candidate, heat.images)
        to_beat = self.ap(incumbent, heat.images)
        return ap >= heat.share * to_beat and abs(ap - to_beat) > _NO_DIFFERENCE_AP

    def _is_clearly_better(self, candidate: Flags, incumbent: Flags) -> bool:
        for count in _DECIDING_IMAGES, _MOST_IMAGES:
            ap = self.ap(candidate, count)
            to_beat = self.ap(incumbent, count)
            if ap - to_beat < max(_MIN_GAIN_AP, _MIN_GAIN_SHARE * to_beat):
                return False
            if len(self.images) < _MIN_IMAGES_FOR_INTERVAL:
                return ap >= 2 * to_beat
            gain = difference(self._scored(candidate, count), self._scored(incumbent, count), weighted=True)
            if gain.low > 0:
                return True
        return False

    def answer(self, doubt: Doubt, flags: Flags) -> Flags:
        """`flags` with the best answer, if that is clearly better than the assumed one."""
        incumbent = _without(flags, doubt.flags)
        candidates = [_without(incumbent, doubt.replaces) | answer for answer in doubt.answers]
        for heat in _HEATS:
            candidates = [each for each in candidates if self._may_gain(each, incumbent, heat)]
            candidates = sorted(candidates, key=partial(self.ap, count=heat.images), reverse=True)[: heat.kept]
        best = max(candidates, key=self.ap, default=None)
        return best if best is not None and self._is_clearly_better(best, incumbent) else incumbent

    def descend(self, doubts: Sequence[Doubt], flags: Flags) -> Flags:
        """Answers one doubt at a time, and all again if an answer changed, since they bear on each other."""
        for _ in range(_ROUNDS):
            before = flags
            for doubt in doubts:
                if "short_side" in doubt.flags:  # sizes are compared unstretched, and stretching then with the best
                    flags = _without(flags, ["stretch"])
                flags = self.answer(doubt, flags)
            if flags == before:
                break
        return flags

    def finds_nothing(self, flags: Flags) -> bool:
        return all(self.ap(flags, count) < NEAR_ZERO_AP for count in (_HEATS[0].images, _DECIDING_IMAGES))


def find_preprocessing(
    loaded: "LoadedModel",
    load: Callable[..., "LoadedModel"],
    given: Flags,
    dataset: Dataset,
    categories: Mapping[int, int],
    canvas: Size | None,
    *,
    must_detect: bool = True,
) -> Flags:
    """The flags to add to those `given`, with which `load` made `loaded`. There are none unless they clearly gain.

    With `must_detect`, it is an error if the model finds next to nothing with any.
    """
    doubts = _doubts(loaded, given)

    def load_with(flags: Flags) -> "LoadedModel":
        return load(**given | flags) if flags else loaded

    search = PreprocessingSearch(load_with, dataset, categories, canvas)
    if not (doubts and search.images):
        return {}
    log.info("Trying the usual preprocessings on up to %d images of %s.", len(search.images), dataset.path)
    found = search.descend(doubts, {})
    if must_detect and search.finds_nothing(found):
        found = search.descend(doubts, search.answer(_combinations(loaded), {}))
    if must_detect and search.finds_nothing(found):
        require_accuracy(search.ap(found), dataset)
    if found:
        log.warning(
            "Using %s, which raises the AP on %d images from %.1f to %.1f. Without --data, give that yourself.",
            as_flags(found),
            min(len(search.images), _DECIDING_IMAGES),
            search.ap({}),
            search.ap(found),
        )
    else:
        log.info("None is clearly better than the assumed one.")
    return found


def reloaded(loaded: "LoadedModel", load: Callable[..., "LoadedModel"], given: Flags, found: Flags) -> "LoadedModel":
    """`loaded` with the flags that were `found`. They join its assumed settings, as the checkpoint lacked them."""
    if not found:
        return loaded
    with quietly():
        better = load(**given | found)
    better.labels = loaded.labels
    unread_calls = {name: value for name, value in loaded.assumed.items() if name.endswith(UNREAD_CALL)}
    better.assumed = {**better.assumed, **unread_calls, **{name: show(value) for name, value in found.items()}}
    return better


def require_accuracy(ap: float, dataset: Dataset) -> None:
    if ap < NEAR_ZERO_AP:
        raise CheckFailedError(
            f"The model finds next to nothing in {dataset.path}: AP {ap:.1f}. Nothing was written. Check the order of "
            "its classes (--labels), the flags that you gave, and what it assumed (detrt -v lists that), such as "
            "the anchors. To export it as it is, leave out --data."
        )
