"""MultiLevelRoIAlign in standard operators."""

import itertools
import math
from collections.abc import Sequence

from onnx import TensorProto

from detrt.core.errors import DetrtError
from detrt.core.operators import BatchedNMS, MultiLevelRoIAlign
from detrt.graph.model import TensorType
from detrt.graph.plugin_free.syntax import constants, floats, sides

MAX_GATHERED = 1 << 25  # feature values held at once, by a runtime that may not fuse a gather with its sum
MAX_GATHERED_IF_FUSED = 1 << 30  # they are then never held, but must fit one tensor


def _taps(axis: str, side: int, samples: int) -> str:
    """Along one axis: each bin's pixel indices and weights, as [boxes, P, 2 * samples]."""
    a = axis
    centres = floats((i + 0.5) / (side * samples) for i in range(side * samples))
    return f"""
        {a}_from = Mul ({a}1, scale)
        {a}_to = Mul ({a}2, scale)
        {a}_span = Sub ({a}_to, {a}_from)
        {a}_length = Max ({a}_span, unit)
        {a}_centres = Constant <value = float[1, {side}, {samples}] {{{centres}}}> ()
        {a}_offsets = Mul ({a}_length, {a}_centres)
        {a} = Add ({a}_from, {a}_offsets)
        {a}_after = GreaterOrEqual ({a}, minus_one)
        {a}_before = LessOrEqual ({a}, {a}_pixels)
        {a}_inside = And ({a}_after, {a}_before)
        {a}_last = Sub ({a}_pixels, unit)
        {a}_safe = Where ({a}_inside, {a}, zero)
        {a}_positive = Relu ({a}_safe)
        {a}_clamped = Min ({a}_positive, {a}_last)
        {a}_low = Floor ({a}_clamped)
        {a}_next = Add ({a}_low, unit)
        {a}_high = Min ({a}_next, {a}_last)
        {a}_fraction = Sub ({a}_clamped, {a}_low)
        {a}_share = Where ({a}_inside, share, zero)
        {a}_high_weight = Mul ({a}_fraction, {a}_share)
        {a}_low_weight = Sub ({a}_share, {a}_high_weight)
        {a}_pixel = Concat <axis = 2> ({a}_low, {a}_high)
        {a}_weight = Concat <axis = 2> ({a}_low_weight, {a}_high_weight)
        {a}_index = Cast <to = 6> ({a}_pixel)
        {a}_indices = Reshape ({a}_index, {a}_shape)
        {a}_weights = Reshape ({a}_weight, {a}_shape)"""


def has_standard_form(op: BatchedNMS | MultiLevelRoIAlign) -> bool:
    """Max pooling and adaptive sampling read a varying number of pixels, which fixed shapes cannot say."""
    return isinstance(op, BatchedNMS) or (op.sampling_ratio > 0 and not op.max_pooling)


def _weighted_sum(indices: str, weights: str, result: str, by_matmul: bool) -> str:
    """Of the `table`'s rows, as [bins, 1, C]. TensorRT fuses the sum with its gather; the CPU prefers MatMul."""
    gather = f"gathered = Gather (table, {indices})"
    if by_matmul:
        return f"""{gather}
            {result} = MatMul ({weights}, gathered)"""
    return f"""{gather}
            terms = Mul (gathered, {weights})
            {result} = ReduceSum (terms, tap_axis)"""


def roi_align_graph(
    op: MultiLevelRoIAlign, inputs: Sequence[TensorType], max_gathered: int, by_matmul: bool = False
) -> str:
    """The pyramid becomes one table of pixels. A bin is a gather of its pixels, times their weights.

    Boxes are taken in chunks of at most `max_gathered` feature values.
    """
    if not has_standard_form(op):
        what = "max RoI pooling" if op.max_pooling else "RoIAlign with an adaptive sampling_ratio"
        raise DetrtError(
            f"The model uses {what}, which reads a varying number of pixels and exists only as a plugin. "
            "Build it with standard TensorRT on the GPU itself, without --no-plugins or --target."
        )
    (_, (batch, per_image, _)), *levels = inputs
    kind, (_, channels, _, _) = levels[0]
    element = "float16" if kind == TensorProto.FLOAT16 else "float"
    heights, widths = ([shape[axis] for _, shape in levels] for axis in (2, 3))
    *starts, pixels = itertools.accumulate(map(math.prod, zip(heights, widths, strict=True)), initial=0)
    down, across, taps, total = op.output_height, op.output_width, 2 * op.sampling_ratio, batch * per_image
    fits = max(max_gathered // (down * across * taps**2 * channels), 1)
    chunk = max(size for size in range(1, min(fits, total) + 1) if total % size == 0)
    chunks, bins = total // chunk, chunk * down * across
    numbers = range(len(levels))

    def look_up(name: str, kind: str, values: str) -> str:
        return f"""
        {name}_table = Constant <value = {kind}[{len(levels)}] {{{values}}}> ()
        {name} = Gather ({name}_table, level)"""

    rows = "".join(
        f"""
        turned{i} = Transpose <perm = [0, 2, 3, 1]> (features{i})
        rows{i} = Reshape (turned{i}, rows)"""
        for i in numbers
    )
    bin_weights = [bins, 1, taps * taps] if by_matmul else [bins, taps * taps, 1]
    if chunks == 1:
        pooling = f"""
        {constants(index_shape=[bins, taps * taps], weight_shape=bin_weights)}
        indices = Reshape (all_indices, index_shape)
        weights = Reshape (all_weights, weight_shape)
        {_weighted_sum("indices", "weights", "parts", by_matmul)}"""
    else:
        pooling = f"""
        {constants(index_shape=[chunks, bins, taps * taps], weight_shape=[chunks, *bin_weights])}
        indices = Reshape (all_indices, index_shape)
        weights = Reshape (all_weights, weight_shape)
        chunks = Constant <value_int = {chunks}> ()
        parts = Loop (chunks, "") <body = one_chunk (int64 step, bool go)
            => (bool go_on, {element}[{bins}, 1, {channels}] part) {{
            go_on = Constant <value = bool {{1}}> ()
            chunk_indices = Gather (indices, step)
            chunk_weights = Gather (weights, step)
            {_weighted_sum("chunk_indices", "chunk_weights", "part", by_matmul)}
        }}>"""
    image_starts = ", ".join(str(image * pixels) for image in range(batch))
    return f"""roi_align (boxes, {", ".join(f"features{i}" for i in numbers)}) => (pooled) {{
        {constants(zero=0.0, unit=1.0, minus_one=-1.0, share=1 / op.sampling_ratio, last_axis=[2])}
        {constants(rows=[batch, -1, channels], table_shape=[-1, channels], box_shape=[total, 1, 4])}
        {constants(y_shape=[total, down, 1, taps, 1], x_shape=[total, 1, across, 1, taps])}
        {constants(per_box=[total, 1, 1, 1, 1], per_image=[batch, per_image])}
        {constants(pooled_shape=[batch, per_image, down, across, channels], tap_axis=[1])}
        {rows}
        pyramid = Concat <axis = 1> ({", ".join(f"rows{i}" for i in numbers)})
        table = Reshape (pyramid, table_shape)

        flat = Reshape (boxes, box_shape)
        {sides("flat", "", 2)}
        min_areas = Constant <value_floats = [{floats(op.min_areas)}]> ()
        numbers = Constant <value_floats = [{floats(numbers)}]> ()
        reaches = GreaterOrEqual (area, min_areas)
        reached = Where (reaches, numbers, zero)
        highest = ReduceMax (reached, last_axis)
        level = Cast <to = 6> (highest)
        {look_up("scale", "float", floats(op.scales))}
        {look_up("y_pixels", "float", floats(heights))}
        {look_up("x_pixels", "float", floats(widths))}
        {look_up("pitch", "int32", ", ".join(map(str, widths)))}
        {look_up("level_start", "int32", ", ".join(map(str, starts)))}
        {_taps("y", down, op.sampling_ratio)}
        {_taps("x", across, op.sampling_ratio)}

        image_start = Constant <value = int32[{batch}, 1] {{{image_starts}}}> ()
        start_in_image = Reshape (level_start, per_image)
        start_in_table = Add (start_in_image, image_start)
        box_start = Reshape (start_in_table, per_box)
        box_pitch = Reshape (pitch, per_box)
        row_offsets = Mul (y_indices, box_pitch)
        row_starts = Add (row_offsets, box_start)
        all_indices = Add (row_starts, x_indices)
        exact_weights = Mul (y_weights, x_weights)
        all_weights = Cast <to = {kind}> (exact_weights)
        {pooling}
        pooled = Reshape (parts, pooled_shape)
    }}"""
