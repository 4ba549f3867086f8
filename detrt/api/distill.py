"""`distill`: a small model that has learnt some footage from a large one, with no labels."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detrt.api.arguments import DistillArguments
from detrt.api.export import export_onnx
from detrt.api.given_model import CHECK_IMAGES_FROM_DATA
from detrt.api.models.backends import Model, choose_backend, file_for, is_engine, open_backend, require_runnable
from detrt.api.models.stopwatch import stopwatch_for
from detrt.api.models.students import StudentChoice, require_replaceable
from detrt.api.verb import verb
from detrt.core.canvas import Size
from detrt.core.classes import class_mask, learnt_classes
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.files import atomic, require_file, require_onnx_output, require_output, sha256
from detrt.core.manifest import Distilled, Manifest
from detrt.core.masking import masked
from detrt.core.options import as_list, declared, show
from detrt.core.progress import Pace
from detrt.datasets.sampling import evenly
from detrt.distillation.design import canvas_for
from detrt.distillation.footage import Footage
from detrt.distillation.int8 import int8_form
from detrt.distillation.judging import Examination
from detrt.distillation.lesson import Lesson
from detrt.distillation.report import summary_of
from detrt.distillation.results import DistillResult, FrameCounts
from detrt.distillation.roles import assign_roles
from detrt.distillation.teacher import Teacher
from detrt.distillation.workshop import Workshop
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.checks import CheckFailedError, quietly
from detrt.evaluation.latency import median_latencies
from detrt.evaluation.passes import detect_all
from detrt.evaluation.verdict import change_by_drift, verdict_on
from detrt.graph.model import load_model
from detrt.runtime.cpu.backend import CpuBackend
from detrt.training.examples import may_mirror
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

# Shares of the time limit.
LABELLING = 1 / 3  # of what is left when the frames are drawn
LEAST_TRAINING = 0.25
MOST_FINISHING = 0.25

FINISHING_SECONDS = 75  # for the export, the verdict and INT8
MOST_INT8_DROP = 1.0  # in AP, however large the budget for the student is

_MAY_CHANGE = ("path", "resume", "device", "amp", "max_drop", "int8", "target")  # when a run is resumed
_TIMED_FRAMES = 3


@verb(DistillArguments)
def distill(arguments: DistillArguments) -> DistillResult:
    """Trains a small model on what `teacher` detects in `data`, and writes it with its checkpoint beside it.

    Returns what `--json` writes. If the student clearly loses more than `max_drop`, nothing is written, and the run
    can be resumed with a larger one.

    Example:
        result = distill("detr-resnet-50", ["monday.mp4", "tuesday.mp4"], "yard.onnx", classes=["person", "car"])
        print(*result["summary"], sep="\\n")
    """
    run = _Run(arguments)
    with run.workshop.opened(_identity(arguments), arguments.resume):
        run.draw_frames()
        lesson, examination = run.label()
        run.train(lesson)
        return run.finish(lesson, examination)


def _identity(arguments: DistillArguments) -> dict[str, str]:
    """The options that must be the same for a run to go on, by their flags."""
    options = declared(DistillArguments)
    given = {name: value for name, value in arguments.given().items() if name not in _MAY_CHANGE}
    if not isinstance(given.get("student", ""), str | Path):
        given["student"] = type(arguments.student).__name__
    flags = {name: each.option.metavar if each.option.positional else each.flags[0] for name, each in options.items()}
    return {flags[name]: masked(show(value)) for name, value in given.items()}


@dataclass(frozen=True)
class _Candidate:
    """A form of the student, with what it finds in the held-out frames."""

    path: Path
    manifest: Manifest
    found: list[Detections]

    @classmethod
    def of(cls, path: Path, frames: Sequence[Path]) -> "_Candidate":
        with closing(CpuBackend(path)) as backend:
            return cls(path, backend.manifest, detect_all(backend, frames))


class _Run:
    """The steps of one run. Those that an earlier attempt finished are taken from the workshop."""

    def __init__(self, arguments: DistillArguments) -> None:
        self._clock = Pace(0)
        self._uncounted = 0.0  # seconds of watching cameras
        self._arguments = arguments
        self._limit = 60 * arguments.time_limit
        self._path = Path(arguments.path)
        self._checkpoint = self._path.with_suffix(".pth")
        self._teacher_name = require_runnable(arguments.teacher)
        if not self._teacher_name:
            require_file(Path(arguments.teacher))
        given = [arguments.teacher, arguments.student, arguments.weights]
        inputs = [Path(name) for name in given if isinstance(name, str | Path)]
        require_onnx_output(self._path, inputs)
        require_output(self._checkpoint, inputs)
        with needs_extra("export", "Distilling"):
            from detrt.training.run import choose_device
        self._device = choose_device(arguments.device)
        require_replaceable(self._checkpoint)
        self._student = StudentChoice(arguments)
        self.workshop = Workshop(self._path)

    @property
    def _seconds_left(self) -> float:
        return self._limit - self._clock.elapsed + self._uncounted

    @property
    def _frame_sizes(self) -> list[Size]:
        return list(dict.fromkeys(shot.size for source in self.workshop.shots() for shot in source))

    def draw_frames(self) -> None:
        if self.workshop.noted("shots"):
            return
        arguments = self._arguments
        footage = Footage(as_list(arguments.data), arguments.frames, arguments.duration)
        if footage.watching_seconds or not self._teacher_name:  # a name is exported for this, which takes a minute
            self._require_usable_teacher()
        self._student.require_usable()
        shots = footage.draw(self.workshop.empty_frames_folder())
        self.workshop.note_shots(shots, footage=footage.names, watched=bool(footage.watching_seconds))
        self._uncounted = footage.watching_seconds

    def _require_usable_teacher(self) -> None:
        """Before any time is spent on frames."""
        path = file_for(self._arguments.teacher, None, None)
        manifest = Sidecar.load(path).manifest if is_engine(path) else load_model(path)[1]
        if self._arguments.classes is not None:
            class_mask(self._arguments.classes, manifest.labels)

    @contextmanager
    def _teacher(self, backend: str | None = None) -> Iterator[Model]:
        like = self._frame_sizes if self._teacher_name else ()
        with closing(Model(self._arguments.teacher, backend, like)) as model:
            yield model

    def label(self) -> tuple[Lesson, Examination]:
        roles = assign_roles(self.workshop.shots())
        if not self.workshop.noted("looks"):
            with self._teacher() as model:
                self._label_with(model)
        teacher = self._teacher_manifest
        with self._discarding():
            lesson = Lesson.of(roles, self.workshop.looks(teacher.labels), teacher.labels, self._arguments.conf)
            return lesson, Examination.of(lesson)

    def _label_with(self, model: Model) -> None:
        arguments = self._arguments
        labels = model.manifest.labels
        if arguments.classes is None:
            wanted = np.isin(range(len(labels)), list(learnt_classes(labels)))
            if model.manifest.panoptic:
                wanted[list(model.manifest.panoptic.stuff)] = False
        else:
            with self._discarding():
                wanted = class_mask(arguments.classes, labels)
        mirror = may_mirror(arguments.mirror, [labels[index] for index in np.flatnonzero(wanted).tolist()])
        file = file_for(arguments.teacher, None, model.manifest.canvas)
        teacher = Teacher(model, (sha256(file), model.kind), wanted, mirror)
        looks = teacher.label(assign_roles(self.workshop.shots()), LABELLING * self._seconds_left)
        finishing = min(FINISHING_SECONDS, MOST_FINISHING * self._limit)
        self.workshop.note_looks(
            looks,
            teacher=model.manifest.to_dict(),
            asked_for=[] if arguments.classes is None else [labels[index] for index in np.flatnonzero(wanted).tolist()],
            mirror=mirror,
            minutes=max(self._seconds_left - finishing, LEAST_TRAINING * self._limit) / 60,
        )

    @property
    def _teacher_manifest(self) -> Manifest:
        return Manifest.from_dict(self.workshop.noted("teacher"), self.workshop.folder)

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        """An error in this block is one that the same command would meet again, so nothing is kept to resume."""
        try:
            yield
        except DetrtError:
            self.workshop.discard()
            raise

    def train(self, lesson: Lesson) -> None:
        from detrt.distillation.schooling import Course, NothingLearntError, teach

        workshop = self.workshop
        if workshop.noted("history"):
            return
        arguments = self._arguments
        loaded, learner_class = self._student.load(lesson, self._teacher_manifest.resize)
        teacher = self._teacher_name or Path(arguments.teacher).name
        earlier = loaded.distilled.footage if loaded.distilled else ()
        loaded.distilled = Distilled(teacher, tuple(dict.fromkeys([*earlier, *workshop.noted("footage")])))
        with self._discarding():
            canvas = canvas_for(loaded.resize, self._frame_sizes)
        minutes = workshop.noted("minutes")
        course = Course(minutes, arguments.steps, workshop.noted("mirror"), arguments.seed, self._device, arguments.amp)
        try:
            history = teach(loaded, learner_class, lesson, course, workshop.checkpoint)
        except NothingLearntError:
            workshop.discard()
            raise
        workshop.note(history=history, canvas=canvas)

    def finish(self, lesson: Lesson, examination: Examination) -> DistillResult:
        arguments = self._arguments
        frames = [shot.path for shot in lesson.roles.training]
        student = _Candidate.of(self._export(lesson), examination.paths)
        classes = list(learnt_classes(student.manifest.labels).values())
        taught = lesson.classes.values()
        if lost := [name for name in self.workshop.noted("asked_for") if name in taught and name not in classes]:
            raise self._failure(f"did not learn to find {', '.join(lost)}", "fewer --classes")
        examination = examination.only(classes)
        judgement = examination.judge(student.found, arguments.max_drop)
        if judgement.verdict == "failed":
            doubt = "With no labels that can be several AP off, either way."
            raise self._failure("loses too much", "a larger --max-drop", f"{judgement} {doubt} ")

        at_hand = "cpu" if arguments.target == "cpu" else choose_backend("", None)
        can_time = arguments.target in (None, at_hand)
        if not arguments.int8:
            precision = "It stays in float, as asked."
        elif can_time:
            student, precision = self._in_int8(student, frames, examination, at_hand)
            judgement = examination.judge(student.found, arguments.max_drop)
        else:
            precision = "It stays in float, since there is no TensorRT here to time INT8 on. See detrt calibrate."
        teacher_ms, student_ms = self._latencies(student.path, frames, at_hand) if can_time else (None, None)

        examples = dict.fromkeys(self.workshop.noted("asked_for"), 0) | lesson.examples
        assert judgement.verdict
        result = DistillResult(
            model=str(self._path),
            checkpoint=str(self._checkpoint),
            canvas=list(student.manifest.canvas),
            precision="int8" if student.manifest.quantization else "fp32",
            classes={name: examples[name] for name in classes},
            left_out={name: count for name, count in examples.items() if name not in classes},
            frames=FrameCounts(
                training=len(frames), validation=len(lesson.roles.validation), held_out=len(lesson.roles.held_out)
            ),
            history=self.workshop.noted("history"),
            verdict=judgement.verdict,
            ap_change=judgement.change.ap,
            ap_change_low=judgement.change.low,
            ap_change_high=judgement.change.high,
            drift=examination.drift_of(student.found),
            teacher_ms=teacher_ms,
            student_ms=student_ms,
            minutes=(self._clock.elapsed - self._uncounted) / 60,
            summary=[],
        )
        unjudged = examination.unjudged(classes)
        result["summary"] = summary_of(result, lesson, judgement, unjudged, precision, str(arguments.teacher))
        with atomic(self._path) as model, atomic(self._checkpoint) as checkpoint:
            shutil.copyfile(student.path, model)
            shutil.copyfile(self.workshop.checkpoint, checkpoint)
        return result

    def _failure(self, fault: str, acceptance: str, details: str = "") -> CheckFailedError:
        self.workshop.allow_other_options()
        return CheckFailedError(
            f"The student {fault}, so nothing was written. {details}Repeat the command with --resume and "
            f"{acceptance}, or with a longer --time-limit to do better; the teacher's labels are cached."
        )

    def _export(self, lesson: Lesson) -> Path:
        path = self.workshop.folder / self._path.name
        occupied = [shot.path for shot in lesson.roles.training if len(lesson.objects(lesson.found(shot)))]
        model, options = self._student.to_export(self.workshop.checkpoint)
        width, height = self.workshop.noted("canvas")
        export_onnx(model, path, size=(width, height), check=evenly(occupied, CHECK_IMAGES_FROM_DATA), **options)
        return path

    def _in_int8(
        self, student: _Candidate, frames: Sequence[Path], examination: Examination, backend: str
    ) -> tuple[_Candidate, str]:
        """INT8 must be within the budget of the float student, and not worsen the verdict against the teacher."""
        budget = self._arguments.max_drop
        float_verdict = examination.judge(student.found, budget).verdict

        def is_accurate(path: Path) -> bool:
            found = _Candidate.of(path, examination.paths).found
            is_close = verdict_on(change_by_drift(found, student.found), min(budget, MOST_INT8_DROP)) == "passed"
            return is_close and examination.judge(found, budget).verdict in ("passed", float_verdict)

        with closing(stopwatch_for(student.path, backend, evenly(frames, _TIMED_FRAMES))) as stopwatch:
            path, reason = int8_form(student.path, frames, backend, stopwatch, is_accurate)
        return (_Candidate.of(path, examination.paths) if path else student), reason

    def _latencies(self, student: Path, frames: Sequence[Path], backend: str) -> tuple[float, float]:
        """The teacher's and the student's milliseconds for a frame."""
        images = [read_image(path) for path in evenly(frames, _TIMED_FRAMES)]
        shared = None if is_engine(Path(self._arguments.teacher)) else backend
        with quietly(), self._teacher(shared) as teacher, closing(open_backend(student, backend)) as own:
            teacher_ms, student_ms = median_latencies([teacher, own], images, _TIMED_FRAMES, warm_up=1)
            return teacher_ms / teacher.manifest.batch, student_ms / teacher.manifest.batch
