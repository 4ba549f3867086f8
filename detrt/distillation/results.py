"""What `distill` returns."""

from typing import TypedDict

from detrt.core.matching import Verdict
from detrt.training.results import EpochResult


class FrameCounts(TypedDict):
    training: int
    validation: int
    held_out: int


class DistillResult(TypedDict):
    """A student, and how it compares with its teacher on held-out frames.

    Example:
        result = distill("detr-resnet-50", "yard.mp4", "yard.onnx")
        print(result["verdict"], result["classes"], result["left_out"])
    """

    model: str
    checkpoint: str
    canvas: list[int]
    precision: str  # "fp32" or "int8"
    classes: dict[str, int]  # with the boxes that each was trained on
    left_out: dict[str, int]  # those that had too few, or that it did not learn
    frames: FrameCounts
    history: list[EpochResult]  # the AP is against the teacher's labels, on the validation frames
    verdict: Verdict
    ap_change: float  # an estimate, from the student's agreement with its teacher
    ap_change_low: float  # the 95% interval
    ap_change_high: float
    drift: float  # as `eval --against` measures it
    teacher_ms: float | None  # for a frame; None if this machine lacks the back end
    student_ms: float | None
    minutes: float
    summary: list[str]
