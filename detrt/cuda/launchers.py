"""Launches the kernels. Each structure here mirrors the one of the same name in kernels/."""

import math
import re
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from detrt.core.canvas import Size
from detrt.core.errors import GpuUnavailableError
from detrt.core.operators import MAX_LEVELS, MAX_TOP_K, BatchedNMS, MultiLevelRoIAlign
from detrt.cuda.driver import CudaError, Driver
from detrt.cuda.machine import install_advice

ALIGNMENT = 256


def aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def kernel_source() -> str:
    return "\n".join(path.read_text() for path in sorted(Path(__file__).with_name("kernels").glob("*.cu")))


def kernel_names(source: str) -> list[str]:
    return re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(", source)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class ResizeArgs(Structure):
    _fields_ = (
        *_fields(c_void_p, "frame canvas size"),
        *_fields(c_int, "frame_width frame_height canvas_width canvas_height width height antialias"),
    )


class Level(Structure):
    _fields_ = (("features", c_void_p), *_fields(c_int, "height width"), *_fields(c_float, "scale min_area"))


class RoiAlignArgs(Structure):
    _fields_ = (
        ("levels", Level * MAX_LEVELS),
        *_fields(c_void_p, "boxes pooled order"),
        *_fields(c_int, "level_count boxes_per_image channels pixel_stride"),
        *_fields(c_int, "output_height output_width sampling_ratio max_pooling"),
    )


class NmsArgs(Structure):
    _fields_ = (
        *_fields(c_void_p, "boxes scores kept_boxes kept_scores kept_counts"),
        *_fields(c_void_p, "best_boxes best_scores best_groups best_counts"),
        *_fields(c_int, "groups candidates capacity max_output"),
        *_fields(c_float, "iou_threshold score_threshold"),
    )


@dataclass(frozen=True)
class Pyramid:
    """Feature maps in device memory, the finest first."""

    addresses: Sequence[int]
    shapes: Sequence[Sequence[int]]  # per level: B, C, H, W, whatever the layout
    half: bool
    pixel_stride: int  # channels-last: elements per pixel, padding included; planar: 0


@dataclass(frozen=True)
class _NmsWorkspace:
    """Each group's surviving boxes come first, then their scores, then their counts."""

    capacity: int  # survivors kept of each group
    scores_offset: int
    counts_offset: int
    size: int

    @classmethod
    def of(cls, op: BatchedNMS, shape: Sequence[int]) -> "_NmsWorkspace":
        batch, groups, candidates = shape
        capacity = min(candidates, op.max_output)
        survivors = batch * groups * capacity
        scores_offset = aligned(survivors * 16)
        counts_offset = scores_offset + aligned(survivors * 4)
        return cls(capacity, scores_offset, counts_offset, counts_offset + batch * groups * 4)


def nms_workspace_size(op: BatchedNMS, shape: Sequence[int]) -> int:
    return _NmsWorkspace.of(op, shape).size


def roi_align_workspace_size(batch: int, per_image: int) -> int:
    return 4 * batch * per_image


class Kernels:
    """Compiles on creation, so that a launch only enqueues and can be captured in a graph."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        source = kernel_source()
        with driver.current():
            self._kernels = driver.load_kernels(source, kernel_names(source))

    def resize(
        self,
        addresses: tuple[int, int, int],
        frame: Size,
        canvas: Size,
        size: Size,
        antialias: bool,
        stream: int,
    ) -> None:
        """`addresses` are those of the frame, of the canvas, and of the two integers that receive `size`."""
        args = ResizeArgs(*addresses, *frame, *canvas, *size, antialias)
        self._driver.launch(self._kernels["resize"], (math.ceil(canvas[0] / 128), canvas[1]), 128, args, stream)

    def roi_align(
        self,
        op: MultiLevelRoIAlign,
        boxes: int,
        per_image: int,
        pyramid: Pyramid,
        pooled: int,
        workspace: int,
        stream: int,
    ) -> None:
        """With no `workspace`, the boxes are pooled in the order given. The result is the same."""
        if per_image > MAX_TOP_K:
            raise CudaError(f"RoIAlign takes at most {MAX_TOP_K} boxes per image, not {per_image}.")
        batch, channels = pyramid.shapes[0][:2]
        args = RoiAlignArgs(
            boxes=boxes,
            pooled=pooled,
            order=workspace,
            level_count=len(op.scales),
            boxes_per_image=per_image,
            channels=channels,
            pixel_stride=pyramid.pixel_stride,
            output_height=op.output_height,
            output_width=op.output_width,
            sampling_ratio=op.sampling_ratio,
            max_pooling=op.max_pooling,
        )
        for index, (address, shape) in enumerate(zip(pyramid.addresses, pyramid.shapes, strict=True)):
            _, _, height, width = shape
            args.levels[index] = Level(address, height, width, op.scales[index], op.min_areas[index])
        name = "roi_align_float16" if pyramid.half else "roi_align_float32"
        channels_in_16_bytes = 8 if pyramid.half else 4
        if pyramid.pixel_stride and channels % channels_in_16_bytes == 0:
            name += "_packed"
        if workspace:
            self._driver.launch(self._kernels["roi_order"], (math.ceil(per_image / 32), batch), 256, args, stream)
        self._driver.launch(self._kernels[name], (batch * per_image, 1), 256, args, stream)

    def nms(
        self,
        op: BatchedNMS,
        shape: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        """`shape` is that of the scores: B, G, N."""
        batch, groups, candidates = shape
        if candidates > MAX_TOP_K:
            raise CudaError(f"NMS takes at most {MAX_TOP_K} candidates per group, not {candidates}.")
        layout = _NmsWorkspace.of(op, shape)
        args = NmsArgs(
            groups=groups,
            candidates=candidates,
            capacity=layout.capacity,
            max_output=op.max_output,
            iou_threshold=op.iou_threshold,
            score_threshold=op.score_threshold,
            kept_boxes=workspace,
            kept_scores=workspace + layout.scores_offset,
            kept_counts=workspace + layout.counts_offset,
        )
        args.boxes, args.scores = inputs
        args.best_boxes, args.best_scores, args.best_groups, args.best_counts = outputs
        merging_threads = min(aligned(layout.capacity), 512)
        self._driver.launch(self._kernels["nms_suppress"], (batch * groups, 1), 1024, args, stream)
        self._driver.launch(self._kernels["nms_merge"], (batch * groups, 1), merging_threads, args, stream)


@cache
def kernels_for(driver: Driver) -> Kernels:
    try:
        return Kernels(driver)
    except (CudaError, RuntimeError) as error:  # the bindings raise RuntimeError for a missing NVRTC
        raise GpuUnavailableError(f"The CUDA kernels do not load ({error}). {install_advice()}") from error
