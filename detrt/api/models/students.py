"""The model that `distill` trains: the default student, or the user's own. PyTorch is imported only on use."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from detrt.api.arguments import DistillArguments
from detrt.api.given_model import learner_of, load_for_training
from detrt.core.canvas import ResizeRule
from detrt.core.errors import DetrtError
from detrt.core.options import flag
from detrt.datasets.sampling import evenly
from detrt.distillation.design import design_for
from detrt.distillation.lesson import Lesson
from detrt.evaluation.checks import quietly
from detrt.export.options import CheckpointOptions
from detrt.export.saved import OWN_ARCHITECTURE_KEY, STUDENT_KEY
from detrt.families import ModelOptions
from detrt.families.loading import load_detector
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel
    from detrt.training.learner import Learner

_TYPICAL_FRAMES = 8


def _configuration_in(checkpoint: Path) -> Any:
    import torch

    return torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)["config"]


def require_replaceable(checkpoint: Path) -> None:
    """The user does not name the checkpoint, so it may replace only an earlier student's."""
    if not checkpoint.exists():
        return
    try:
        is_a_students = STUDENT_KEY in _configuration_in(checkpoint)
    except Exception:  # each kind of foreign file raises its own kind
        is_a_students = False
    if not is_a_students:
        raise DetrtError(f"The checkpoint would replace {checkpoint}, which is no student's. Choose another -o.")


class StudentChoice:
    def __init__(self, arguments: DistillArguments) -> None:
        self._model = arguments.student
        self._options = arguments.given(CheckpointOptions, ModelOptions)
        self._seed = arguments.seed
        if self._model is None and (unused := sorted(self._options.keys() - {"short_side"})):
            raise DetrtError(f"{', '.join(map(flag, unused))} can only be set on your own model. Add --student MODEL.")

    def require_usable(self) -> None:
        """Before any time is spent on frames."""
        from detrt.families.default_student import imagenet_state

        if self._model is None:
            imagenet_state()
        else:
            learner_of(self._as_given())

    def _as_given(self) -> "LoadedModel":
        with quietly():
            return load_detector(self._model, **{name: it for name, it in self._options.items() if name != "labels"})

    def load(self, lesson: Lesson, teacher: ResizeRule) -> tuple["LoadedModel", type["Learner"]]:
        """The default student is fitted to the lesson. So is the size of another, if it learns from crops."""
        import torch

        from detrt.families.default_student import StudentLearner, is_student, new_student

        frames, boxes = lesson.training_boxes()
        design = design_for(frames, boxes, teacher, self._options.get("short_side"))
        if self._model is None:
            torch.manual_seed(self._seed)
            typical = (read_image(shot.path) for shot in evenly(lesson.roles.training, _TYPICAL_FRAMES))
            return new_student(design, typical, most_objects=max(map(len, boxes))), StudentLearner

        options = dict(self._options)
        given = self._as_given()
        has_own_size = given.resize.stretch or given.distilled or options.keys() & {"short_side", "long_side"}
        if learner_of(given).takes_crops and not has_own_size:
            options |= {"short_side": design.rule.short_side, "long_side": design.rule.long_side}
        loaded, learner_class = load_for_training(self._model, options, lesson.training_set())
        return loaded, StudentLearner if is_student(loaded) else learner_class

    def to_export(self, checkpoint: Path) -> tuple[Any, dict[str, Any]]:
        """The model and the options that export a trained student. Only the user's own architecture needs any."""
        if OWN_ARCHITECTURE_KEY not in _configuration_in(checkpoint):
            return checkpoint, {}
        if isinstance(self._model, str | Path):
            return self._model, {"weights": checkpoint}
        from detrt.export.live import plain_copy

        return plain_copy(self._model), {"weights": checkpoint}  # the caller's keeps its weights
