"""Decides whether a changed model still detects well enough, on frames that played no part in changing it."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.matching import DRIFT_AT_ONE_AP, drift
from detrt.datasets.coco import Dataset
from detrt.evaluation.passes import detect_all
from detrt.evaluation.precision import Scored, difference
from detrt.runtime.backend import Backend

MIN_DETECTIONS = 50
CONFIDENT = 0.5


class UnjudgedError(DetrtError):
    """The frames cannot tell a good result from a bad one."""


class Gate:
    def __init__(
        self,
        original: Callable[[list[Path]], list[Detections]],
        labels: Sequence[str],
        frames: Sequence[Path] | Dataset,
        max_drop: float,
    ) -> None:
        self.max_drop, self._dataset = max_drop, frames if isinstance(frames, Dataset) else None
        self.paths = list(frames.images.values() if isinstance(frames, Dataset) else frames)
        self._categories = self._dataset.category_ids(labels) if self._dataset else {}
        self.expected = original(self.paths)
        self.scored = self.score(self.expected)
        self.confident = sum(int((found.confidence > CONFIDENT).sum()) for found in self.expected)

    def require_enough(self) -> None:
        if self.confident < MIN_DETECTIONS:
            raise UnjudgedError(
                f"The model has {self.confident} detections over {CONFIDENT} in the {len(self.paths)} frames that "
                f"are to judge the result, and at least {MIN_DETECTIONS} are needed. Give more frames in which it "
                "finds objects."
            )
        if self.scored and (ap := self.scored.figures["ap"] or 0) <= self.max_drop:
            raise DetrtError(
                f"The original model has only {ap:.1f} AP on --data, so no loss could exceed --max-drop. "
                "Check that the labels belong to these images and classes."
            )

    def score(self, found: Sequence[Detections]) -> Scored | None:
        return Scored(self._dataset, self._categories, found) if self._dataset else None

    def judge(self, candidate: Backend) -> tuple[bool, str]:
        """Whether it passes, and the evidence."""
        found, frames = detect_all(candidate, self.paths), f"on {len(self.paths)} held-out frames"
        if self.scored and (scored := self.score(found)):
            change = difference(scored, self.scored)
            return change.ap >= -self.max_drop, f"{change} {frames}; --max-drop is {self.max_drop:g}"
        moved, limit = drift(zip(self.expected, found, strict=True)), DRIFT_AT_ONE_AP * math.sqrt(self.max_drop)
        return moved <= limit, f"a drift of {moved:.3f} {frames}; --max-drop {self.max_drop:g} allows {limit:.3f}"
