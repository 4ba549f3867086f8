"""Trains a student on a lesson with the loop of `finetune`, and leaves out the classes that it did not learn."""

import logging
from dataclasses import dataclass
from pathlib import Path

from detrt.core.classes import learnt_classes
from detrt.core.errors import DetrtError
from detrt.datasets.sampling import evenly
from detrt.distillation.design import crop_for
from detrt.distillation.lesson import Lesson
from detrt.evaluation.checks import quietly
from detrt.export.loaded import LoadedModel
from detrt.export.saved import STUDENT_KEY
from detrt.runtime.options import DEFAULT_CONF
from detrt.training.learner import Learner
from detrt.training.loop import Loop
from detrt.training.options import TrainingOptions
from detrt.training.results import EpochResult
from detrt.training.run import prepare_loop, train
from detrt.training.saving import configuration_of, save

log = logging.getLogger(__name__)

EPOCHS = 10
FRAMES_TO_FIND_A_CLASS = 16


class NothingLearntError(DetrtError):
    """The student finds no class."""


@dataclass(frozen=True)
class Course:
    """What decides a student's training, beside its lesson."""

    minutes: float
    steps: int  # at most
    mirror: bool
    seed: int
    device: str
    amp: bool


def teach(
    loaded: LoadedModel, learner_class: type[Learner], lesson: Lesson, course: Course, checkpoint: Path
) -> list[EpochResult]:
    """Writes the `checkpoint`. It goes on from the partial one, if there is one."""
    frames, boxes = lesson.training_boxes()
    epochs = min(EPOCHS, course.steps)
    plan = TrainingOptions(
        epochs=epochs,
        time_limit=course.minutes,
        train_batch=learner_class.batch,
        lr=learner_class.rate,
        mirror=course.mirror,
        jitter=True,
        crop=crop_for(loaded.resize, frames, boxes) if learner_class.takes_crops else None,
        seed=course.seed,
    )
    doubts = lesson.training_doubts()
    steps = course.steps // epochs
    loop = prepare_loop(loaded, learner_class, lesson.training_set(), plan, course.device, course.amp, doubts, steps)
    loop.configuration = {**loop.configuration, STUDENT_KEY: True}
    with quietly("detrt.datasets"):  # the few validation frames need not hold every class
        history = train(loop, lesson.validation_set(), checkpoint)
    _leave_out_unlearnt(loop, checkpoint, history)
    return history


def _finds(loop: Loop, class_id: int) -> bool:
    """Whether `detrt run` would show any of this class, in frames from which it was taught."""
    examples = evenly([each for each in loop.examples if class_id in each.classes], FRAMES_TO_FIND_A_CLASS)
    for example in examples:
        (found,) = loop.detect([example])
        if ((found.class_id == class_id) & (found.confidence >= DEFAULT_CONF)).any():
            return True
    return False


def _leave_out_unlearnt(loop: Loop, checkpoint: Path, history: list[EpochResult]) -> None:
    loaded = loop.learner.loaded
    classes = learnt_classes(loaded.labels)
    learnt = {index: name for index, name in classes.items() if _finds(loop, index)}
    if not learnt:
        raise NothingLearntError(
            f"After {loop.steps_taken} steps the student finds nothing, so nothing was written. "
            "Raise --time-limit or --steps; the teacher's labels are cached."
        )
    if learnt != classes:
        loop.learner.to("cpu")
        known = dict(enumerate(learnt, 1 if loaded.has_background else 0))
        type(loop.learner)(loaded, list(learnt.values()), known)
        save(checkpoint, loaded.model, configuration_of(loaded) | {STUDENT_KEY: True}, history=history)
