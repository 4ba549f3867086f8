"""What `distill` says of its student."""

import shlex
from collections.abc import Sequence

from detrt.distillation.lesson import MIN_BOXES, MIN_CLASS_FRAMES, Lesson, listing
from detrt.distillation.results import DistillResult
from detrt.evaluation.verdict import Judgement


def summary_of(
    result: DistillResult, lesson: Lesson, judgement: Judgement, unjudged: Sequence[str], precision: str, teacher: str
) -> list[str]:
    """`precision` is a sentence on INT8, and `unjudged` are the classes that the held-out frames lack."""
    width, height = result["canvas"]
    lines = [f"It learnt {listing(result['classes'])} from {result['frames']['training']} frames, at {width}x{height}."]
    taught = set(lesson.classes.values())
    if rare := {name: count for name, count in result["left_out"].items() if name not in taught}:
        lines.append(f"Left out, with under {MIN_BOXES} boxes or {MIN_CLASS_FRAMES} frames: {listing(rare)}.")
    if unlearnt := {name: count for name, count in result["left_out"].items() if name in taught}:
        lines.append(f"Left out, since it did not learn to find them: {listing(unlearnt)}.")
    scope = ", on the classes that it learnt only" if result["left_out"] else ""
    lines.append(f"Accuracy against the teacher{scope}: {judgement}")
    if unjudged:
        lines.append(f"Not judged, since the held-out frames have none: {', '.join(unjudged)}.")
    if result["student_ms"] and result["teacher_ms"]:
        gain = result["teacher_ms"] / result["student_ms"]
        times = f"{result['student_ms']:.1f} ms a frame, against the teacher's {result['teacher_ms']:.1f}"
        lines.append(f"Speed on this machine: {times}, which is {gain:.1f} times as fast.")
        if gain <= 1:
            lines.append("The student is no faster than its teacher, so keep the teacher.")
    command = f"detrt eval {shlex.quote(result['model'])} --against {shlex.quote(teacher)} --data NEW_FOOTAGE"
    return [
        *lines,
        precision,
        "The student is special to this footage. Other light, weather, seasons and cameras were not tested.",
        f"To check it on those, compare with today's drift of {result['drift']:.2f}: {command}",
    ]
