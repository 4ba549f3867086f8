"""The accuracy verdict: whether a changed model still detects well enough. Every verb that makes one shares it.

docs/measuring.md states the rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.matching import DRIFT_AT_ONE_AP, Basis, Verdict, drift_terms
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import digest_of, paths_of
from detrt.datasets.split import Split
from detrt.evaluation.checks import CheckFailedError
from detrt.evaluation.passes import cached_detections
from detrt.evaluation.precision import RESAMPLES, Difference, Scored, difference, resampled_counts
from detrt.video.sources import read_image

MIN_DETECTIONS = 50
CONFIDENT = 0.5
# Few frames give a wide interval, which would reach into the budget for a bad model too.
MOST_BUDGETS_LOST = 2

Frames = Dataset | Sequence[Path]  # with labels, or without


class UnjudgedError(DetrtError):
    """The frames cannot tell a good result from a bad one."""


def verdict_on(change: Difference, max_drop: float) -> Verdict:
    """The rule. A change that is NaN fails."""
    if change.low >= -max_drop:
        return "passed"
    may_be_within_budget = change.high >= -max_drop
    is_near_budget = change.ap >= -MOST_BUDGETS_LOST * max_drop
    return "inconclusive" if may_be_within_budget and is_near_budget else "failed"


def change_by_drift(candidate: Sequence[Detections], reference: Sequence[Detections]) -> Difference:
    """The change in AP that the drift between two models implies, with a bootstrap over the frames."""
    terms = np.array([drift_terms(*pair) for pair in zip(reference, candidate, strict=True)])  # [frames, 2]
    as_measured = np.ones(len(terms))
    resampled = resampled_counts(len(terms), RESAMPLES, np.random.default_rng(0))
    lost, total = (np.vstack([as_measured, resampled]) @ terms).T
    drifts = lost / np.maximum(total, 1e-9)
    changes = 0.0 - (drifts / DRIFT_AT_ONE_AP) ** 2  # from 0.0, so that no change is not shown as -0.00
    return Difference.of(changes[0], changes[1:])


@dataclass(frozen=True)
class Judgement:
    """What a changed model loses on held-out frames, and the verdict on that."""

    by: Basis
    frames: int
    change: Difference
    max_drop: float | None  # the budget, if there is one

    @property
    def verdict(self) -> Verdict | None:
        return None if self.max_drop is None else verdict_on(self.change, self.max_drop)

    def __str__(self) -> str:
        basis = "" if self.by == "ap" else f", as estimated from {self.by}"
        measured = f"{self.change} on {self.frames} held-out frames{basis}."
        if self.max_drop is None:
            return measured
        budget = f"the budget of {self.max_drop:g}"
        if self.verdict == "passed":
            return f"{measured} That is within {budget}."
        if self.verdict == "failed":
            return f"{measured} That is beyond {budget}."
        side = "over" if self.change.ap < -self.max_drop else "within"
        return (
            f"{measured} That is {side} {budget}, but on too little data for a verdict. To be sure, "
            "give more data or raise --frames, or run detrt eval --against the original on other frames."
        )

    def refuse_if_failed(self, subject: str, cure: str) -> None:
        if self.verdict != "failed":
            return
        hint = " Drift overrates some changes: --data instances.json judges by AP itself." if self.by == "drift" else ""
        raise CheckFailedError(
            f"{subject} loses too much, so nothing was written: {self} {cure}{hint} "
            "If this loss is acceptable, raise --max-drop; the work done so far is cached."
        )


def require_detections(found: Sequence[Detections], subject: str) -> None:
    """Refuses frames in which the reference, called `subject`, finds too little to judge another model by."""
    confident = sum(int((each.confidence > CONFIDENT).sum()) for each in found)
    if confident < MIN_DETECTIONS:
        raise UnjudgedError(
            f"{subject} has {confident} detections over {CONFIDENT} in the {len(found)} frames that "
            f"are to judge the result, and at least {MIN_DETECTIONS} are needed. Give more frames in which it "
            "finds objects."
        )


def paths_in(frames: Frames) -> list[Path]:
    return list(frames.images.values() if isinstance(frames, Dataset) else frames)


class Baseline:
    """What the original model detects in some frames. Changed models are judged against it."""

    def __init__(self, frames: Frames, labels: Sequence[str], found: Sequence[Detections]) -> None:
        self.paths = paths_in(frames)
        self.found = found
        self._labels = labels
        self._dataset = frames if isinstance(frames, Dataset) else None
        self._categories = self._dataset.category_ids(labels) if self._dataset else {}

    @classmethod
    def of(cls, original: Path, labels: Sequence[str], frames: Frames) -> "Baseline":
        return cls(frames, labels, cached_detections(original, labels, paths_in(frames), "the original model"))

    def score(self, found: Sequence[Detections]) -> Scored | None:
        """None if the frames have no labels."""
        return Scored(self._dataset, self._categories, found) if self._dataset else None

    @cached_property
    def _scored(self) -> Scored | None:
        return self.score(self.found)

    def require_enough(self, max_drop: float) -> None:
        """Refuses frames on which any model would pass."""
        require_detections(self.found, "The model")
        if self._scored is None:
            return
        ap = self._scored.figures["ap"] or 0
        if ap <= max_drop:
            raise DetrtError(
                f"The original model has only {ap:.1f} AP on --data, so no loss could exceed --max-drop. "
                "Check that the labels belong to these images and classes."
            )

    def judge(self, found: Sequence[Detections], max_drop: float | None) -> Judgement:
        """Judges a changed model by its detections in these frames."""
        scored = self.score(found)
        if scored and self._scored:
            return Judgement("ap", len(found), difference(scored, self._scored), max_drop)
        return Judgement("drift", len(found), change_by_drift(found, self.found), max_drop)

    def judge_model(self, model: Path, max_drop: float | None) -> Judgement:
        return self.judge(cached_detections(model, self._labels, self.paths, "the changed model"), max_drop)


def held_out_frames(parts: Split, dataset: Dataset | None) -> Frames:
    """The samples that are held out, with their labels. If they have none, the labelled images take their place."""
    held_out = paths_of(parts.held_out)
    if dataset is None:
        return held_out
    labelled = {path.resolve(): path for path in dataset.images.values()}
    if all(path.resolve() in labelled for path in held_out):
        return dataset.only([labelled[path.resolve()] for path in held_out])
    fitted_to = {sample.digest for sample in parts.fitting}
    return dataset.only([path for path in dataset.images.values() if digest_of(read_image(path)) not in fitted_to])
