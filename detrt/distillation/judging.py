"""Estimates what a student loses against its teacher, with no labels. benchmarks/distill.py shows how well that works.

Drift counts every difference as a loss, though much of it is the teacher's own noise. So both models are scored
against a referee: the teacher's second look at each held-out frame, which neither has seen.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from detrt.core.detections import Detections
from detrt.core.matching import drift
from detrt.datasets.coco import Dataset
from detrt.distillation.lesson import Lesson
from detrt.evaluation.comparison import paired_by_class_name
from detrt.evaluation.precision import Difference, Scored, difference
from detrt.evaluation.verdict import Judgement, UnjudgedError, require_detections

# The true AP that is lost for each point against the referee. Missed and false objects, which AP50 counts, cost most.
# Loose boxes cost little, since the referee's are much more like the teacher's than a person's would be.
AP_PER_POINT_OF_AP50 = 0.65
AP_PER_POINT_OF_AP = 0.1

RUNS = 10  # of neighbouring frames, which count as one sample each. More frames of the same stretches tell little more


def estimated_change(referee: Dataset, student: Sequence[Detections], teacher: Sequence[Detections]) -> Difference:
    """The worse of two estimates. A student cannot be shown to beat its own referee, so no gain is claimed."""
    ours, theirs = (Scored(referee, referee.categories_of(found[0].class_names), found) for found in (student, teacher))
    run = math.ceil(len(student) / RUNS)
    by_objects = AP_PER_POINT_OF_AP50 * np.array(astuple(difference(ours.at_iou_50(), theirs.at_iou_50(), run=run)))
    by_boxes = AP_PER_POINT_OF_AP * np.array(astuple(difference(ours, theirs, run=run)))
    return Difference(*np.minimum(by_objects, by_boxes).clip(max=0).tolist())


@dataclass(frozen=True)
class Examination:
    """The held-out frames, with what the teacher found in them at each look."""

    referee: Dataset
    teacher: list[Detections]

    @classmethod
    def of(cls, lesson: Lesson) -> "Examination":
        """Refuses frames on which any student would pass."""
        shots = lesson.roles.held_out
        referee = lesson.dataset({shot: lesson.looks.second[shot] for shot in shots}, "the held-out frames")
        teacher = [lesson.looks.first[shot] for shot in shots]
        require_detections([lesson.of_classes(found) for found in teacher], "The teacher")
        if not referee.annotations:
            raise UnjudgedError("At a second look, the teacher finds nothing in the held-out frames. Try --no-mirror.")
        return cls(referee, teacher)

    @property
    def paths(self) -> list[Path]:
        return list(self.referee.images.values())

    def unjudged(self, names: Collection[str]) -> list[str]:
        """Those of these classes that have no object in the held-out frames."""
        seen = {self.referee.categories[box["category_id"]] for box in self.referee.annotations}
        return [name for name in names if name not in seen]

    def only(self, names: Collection[str]) -> "Examination":
        categories = {category: name for category, name in self.referee.categories.items() if name in names}
        annotations = [box for box in self.referee.annotations if box["category_id"] in categories]
        if not annotations:
            raise UnjudgedError(f"The held-out frames hold no {' or '.join(names)} to judge by. Give more footage.")
        return replace(self, referee=replace(self.referee, categories=categories, annotations=annotations))

    def judge(self, student: Sequence[Detections], max_drop: float) -> Judgement:
        return Judgement("agreement", len(student), estimated_change(self.referee, student, self.teacher), max_drop)

    def drift_of(self, student: Sequence[Detections]) -> float:
        return drift(paired_by_class_name(self.teacher, student))
