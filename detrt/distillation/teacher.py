"""Has the teacher label as many frames as its time allows. What it has labelled before comes from the cache."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detrt.core.cache import cached
from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.files import sha256
from detrt.core.progress import Pace
from detrt.distillation.footage import Shot
from detrt.distillation.options import MIN_FRAMES
from detrt.distillation.roles import Roles
from detrt.evaluation.passes import from_stored, to_stored
from detrt.evaluation.verdict import CONFIDENT, MIN_DETECTIONS
from detrt.runtime.backend import Backend, detect_each
from detrt.training.examples import mirrored_boxes
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

LEAST_KEPT = 0.02  # the confidence below which a detection is not even stored
ZOOM_OUT = 0.9  # of the second look, where a mirror would change a class

_FRAMES_IN_AN_ENTRY = 8  # of the cache
_SECONDS_BETWEEN_REPORTS = 20


@dataclass
class Looks:
    """What the teacher found in frames as they are, and at a second look: mirrored, or else zoomed out."""

    first: dict[Shot, Detections] = field(default_factory=dict)
    second: dict[Shot, Detections] = field(default_factory=dict)


@dataclass(frozen=True)
class Teacher:
    backend: Backend
    identity: object  # of its weights, in the cache's keys
    wanted: NDArray[np.bool_]  # by class id
    mirror: bool

    def label(self, roles: Roles, seconds: float) -> Looks:
        """Held-out frames get both looks, and the others a second one if time is left.

        However short the time, it labels enough frames to start on, and to give a verdict if the footage can.
        """
        looks = Looks()
        clock = Pace(_SECONDS_BETWEEN_REPORTS)
        held_out = set(roles.held_out)

        def look_first(shots: Sequence[Shot]) -> None:
            looks.first |= self._cached(shots, "plain", self._plain)
            look_again([shot for shot in shots if shot in held_out])

        def look_again(shots: Sequence[Shot]) -> None:
            if shots:
                look = ("mirrored", self._mirrored) if self.mirror else ("zoomed", self._zoomed_out)
                looks.second |= self._cached(shots, *look)
            if clock.due():
                log.info("  %d frames labelled, %.0f s left", len(looks.first), max(seconds - clock.elapsed, 0))

        def can_judge() -> bool:
            found = [looks.first[shot] for shot in held_out & looks.first.keys()]
            return sum(int((each.confidence > CONFIDENT).sum()) for each in found) >= 2 * MIN_DETECTIONS

        order = roles.by_urgency()
        log.info("The teacher labels frames for up to %.0f s.", seconds)
        _work_through(order, look_first, lambda: clock.elapsed < seconds or len(looks.first) < MIN_FRAMES)
        unlabelled = [shot for shot in order if shot in held_out and shot not in looks.first]
        _work_through(unlabelled, look_first, lambda: not can_judge())
        seen_once = [shot for shot in looks.first if shot not in looks.second]
        _work_through(seen_once, look_again, lambda: clock.elapsed < seconds)
        return looks

    def _cached(
        self, shots: Sequence[Shot], name: str, look: Callable[[list[Image]], list[Detections]]
    ) -> dict[Shot, Detections]:
        def run(file: Path) -> None:
            found = look([read_image(shot.path) for shot in shots])
            kept = [replace(each, segments=None)[each.confidence >= LEAST_KEPT] for each in found]
            file.write_text(json.dumps([to_stored(each) for each in kept]))

        key = self.identity, name, [sha256(shot.path) for shot in shots]
        stored = json.loads(cached("labels.json", key, run).read_bytes())
        found = [from_stored(entry, self.backend.manifest.labels) for entry in stored]
        return {shot: each[self.wanted[each.class_id]] for shot, each in zip(shots, found, strict=True)}

    def _plain(self, images: list[Image]) -> list[Detections]:
        return detect_each(self.backend, images)

    def _mirrored(self, images: list[Image]) -> list[Detections]:
        found = self._plain([cv2.flip(image, 1) for image in images])
        return [
            replace(each, xyxy=mirrored_boxes(each.xyxy, image.shape[1]))
            for each, image in zip(found, images, strict=True)
        ]

    def _zoomed_out(self, images: list[Image]) -> list[Detections]:
        shrink = np.array([[ZOOM_OUT, 0, 0], [0, ZOOM_OUT, 0]])
        found = self._plain([cv2.warpAffine(image, shrink, size_of(image)) for image in images])
        return [
            replace(each, xyxy=rescale(each.xyxy / np.float32(ZOOM_OUT), size, size))
            for each, size in zip(found, map(size_of, images), strict=True)
        ]


def _work_through(shots: Sequence[Shot], work: Callable[[Sequence[Shot]], None], goes_on: Callable[[], bool]) -> None:
    for start in range(0, len(shots), _FRAMES_IN_AN_ENTRY):
        if not goes_on():
            return
        work(shots[start : start + _FRAMES_IN_AN_ENTRY])
