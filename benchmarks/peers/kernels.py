"""Our RoIAlign and NMS against torchvision's, on the inputs that they get in the model."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from benchmarks.peers.subjects import Subject
from detrt.core.detections import Image
from detrt.core.operators import BatchedNMS
from detrt.cuda.driver import Driver
from detrt.runtime.cpu.backend import paint_canvas
from tests.support import peers as common
from tests.support.torch_executor import KernelOperators, to_half


class _Recorder:
    def __init__(self, ops: KernelOperators) -> None:
        self.ops, self.calls = ops, list[tuple[str, tuple]]()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def record(*arguments: Any) -> Any:
            self.calls.append((name, arguments))
            return getattr(self.ops, name)(*arguments)

        return record


def _their_nms(op: BatchedNMS, boxes: Tensor, scores: Tensor) -> tuple[str, Callable[[], object]]:
    """It is spared the filtering by score, which ours does too."""
    _, groups, _ = passing = (scores > op.score_threshold).nonzero(as_tuple=True)
    boxes, scores = boxes[passing], scores[passing]
    return f"NMS of {len(scores)} boxes", lambda: batched_nms(boxes, scores, groups, op.iou_threshold)[: op.max_output]


def race(subject: Subject, frames: Sequence[Image], driver: Driver, device: str, half: bool) -> None:
    ops, family, pooler = (
        KernelOperators(driver),
        copy.deepcopy(subject.family),
        subject.model.inner.roi_heads.box_roi_pool,
    )
    recorder = _Recorder(ops)
    model = family.fixed_shape(subject.canvas, recorder).to(device, memory_format=torch.channels_last)
    inputs = paint_canvas(family.manifest(subject.canvas, 1, model.nms.max_output), frames[:1])
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    with driver.current():
        ops.stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else driver.create_stream()
        with torch.autocast(device, torch.float16, enabled=half):
            (to_half(model) if half else model)(*(torch.from_numpy(x).to(device) for x in inputs.values()))
        for name, arguments in recorder.calls:
            if name == "nms":
                title, theirs = _their_nms(*arguments)
            else:  # each gets the features in the layout that it prefers
                boxes, levels = arguments[1][0], {str(i): x.contiguous() for i, x in enumerate(arguments[2])}
                boxes, title = boxes.to(levels["0"].dtype), f"RoIAlign of {len(boxes)} boxes"
                theirs = lambda levels=levels, boxes=boxes: pooler(levels, [boxes], [subject.canvas[::-1]])  # noqa: E731
            print(f"{title}; median (range)")
            common.interleave(
                {
                    "detrt": lambda _, name=name, arguments=arguments: (getattr(ops, name)(*arguments), wait()),
                    "torchvision": lambda _, theirs=theirs: (theirs(), wait()),
                },
                frames,
                min(len(frames), 10),
            )
