"""Launches the kernels. Each structure here mirrors the one of the same name in kernels/."""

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
    return -(-size // ALIGNMENT) * ALIGNMENT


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
    addresses: Sequence[int]
    shapes: Sequence[Sequence[int]]  # per level: B, C, H, W, whatever the layout
    half: bool
    pixel_stride: int  # channels-last: elements per pixel, padding included; planar: 0


def _nms_layout(op: BatchedNMS, shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Survivors kept per group, then the workspace offsets of their scores, their counts and the end."""
    batch, groups, candidates = shape
    capacity = min(candidates, op.max_output)
    scores = aligned(batch * groups * capacity * 16)
    counts = scores + aligned(batch * groups * capacity * 4)
    return capacity, scores, counts, counts + batch * groups * 4


def nms_workspace_size(op: BatchedNMS, shape: Sequence[int]) -> int:
    return _nms_layout(op, shape)[-1]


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
        self._driver.launch(self._kernels["resize"], (-(-canvas[0] // 128), canvas[1]), 128, args, stream)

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
        levels = zip(pyramid.addresses, pyramid.shapes, op.scales, op.min_areas, strict=True)
        args = RoiAlignArgs(
            (Level * MAX_LEVELS)(*(Level(at, shape[2], shape[3], *rest) for at, shape, *rest in levels)),
            *(boxes, pooled, workspace, len(op.scales), per_image, channels),
            *(pyramid.pixel_stride, op.output_height, op.output_width, op.sampling_ratio, op.max_pooling),
        )
        name, pack = ("roi_align_float16", 8) if pyramid.half else ("roi_align_float32", 4)
        if pyramid.pixel_stride and channels % pack == 0:
            name += "_packed"
        if workspace:
            self._driver.launch(self._kernels["roi_order"], (-(-per_image // 32), batch), 256, args, stream)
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
        capacity, scores, counts, _ = _nms_layout(op, shape)
        args = NmsArgs(
            *(*inputs, workspace, workspace + scores, workspace + counts, *outputs),
            *(groups, candidates, capacity, op.max_output, op.iou_threshold, op.score_threshold),
        )
        self._driver.launch(self._kernels["nms_suppress"], (batch * groups, 1), 1024, args, stream)
        self._driver.launch(self._kernels["nms_merge"], (batch * groups, 1), min(aligned(capacity), 512), args, stream)


@cache
def kernels_for(driver: Driver) -> Kernels:
    try:
        return Kernels(driver)
    except (CudaError, RuntimeError) as error:  # the bindings raise RuntimeError for a missing NVRTC
        raise GpuUnavailableError(f"The CUDA kernels do not load ({error}). {install_advice()}") from error
