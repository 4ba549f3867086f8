"""MultiLevelRoIAlign in standard operators."""

import itertools
from collections.abc import Sequence

from onnx import TensorProto

from detrt.core.errors import DetrtError
from detrt.core.operators import BatchedNMS, MultiLevelRoIAlign
from detrt.graph.model import TensorType
from detrt.graph.plugin_free.syntax import constants, floats, integers, sides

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
    """Whether it can run without a plugin. Max pooling and adaptive sampling read a varying number of pixels."""
    return isinstance(op, BatchedNMS) or (op.sampling_ratio > 0 and not op.max_pooling)


def _weighted_sum(indices: str, weights: str, result: str, by_matmul: bool) -> str:
    """Sums rows of `table` into [bins, 1, C]. TensorRT fuses the sum with its gather; the CPU prefers MatMul."""
    gather = f"gathered = Gather (table, {indices})"
    if by_matmul:
        return f"""{gather}
            {result} = MatMul ({weights}, gathered)"""
    return f"""{gather}
            terms = Mul (gathered, {weights})
            {result} = ReduceSum (terms, tap_axis)"""


def _chunk_count(boxes: int, values_per_box: int, max_gathered: int) -> int:
    """The fewest chunks of equal size that each gather at most `max_gathered` values, or else a single box."""
    largest = min(max(max_gathered // values_per_box, 1), boxes)
    size = max(size for size in range(1, largest + 1) if boxes % size == 0)
    return boxes // size


def _pooling(chunks: int, bins: int, taps: int, features: TensorType, by_matmul: bool) -> str:
    """Makes `parts` from `all_indices` and `all_weights`. Each chunk has `bins` bins, of `taps` pixels each."""
    weight_shape = [bins, 1, taps] if by_matmul else [bins, taps, 1]
    if chunks == 1:
        return f"""
        {constants(index_shape=[bins, taps], weight_shape=weight_shape)}
        indices = Reshape (all_indices, index_shape)
        weights = Reshape (all_weights, weight_shape)
        {_weighted_sum("indices", "weights", "parts", by_matmul)}"""
    element = "float16" if features.element_type == TensorProto.FLOAT16 else "float"
    channels = features.shape[1]
    return f"""
        {constants(index_shape=[chunks, bins, taps], weight_shape=[chunks, *weight_shape])}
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


def _of_level(name: str, element: str, values: Sequence[float]) -> str:
    """For each box, the one of `values` that belongs to its `level`."""
    listed = floats(values) if element == "float" else integers(values)
    return f"""
        {name}_table = Constant <value = {element}[{len(values)}] {{{listed}}}> ()
        {name} = Gather ({name}_table, level)"""


def _pixel_rows(level: int) -> str:
    """A level's feature map as [B, pixels, C]."""
    return f"""
        turned{level} = Transpose <perm = [0, 2, 3, 1]> (features{level})
        rows{level} = Reshape (turned{level}, rows)"""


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
    boxes, *levels = inputs
    batch, per_image, _ = boxes.shape
    total = batch * per_image
    numbers = range(len(levels))
    channels = levels[0].shape[1]
    heights = [level.shape[2] for level in levels]
    widths = [level.shape[3] for level in levels]

    # The table holds one image after another, and within each, one level after another.
    areas = [height * width for height, width in zip(heights, widths, strict=True)]
    level_starts = list(itertools.accumulate(areas[:-1], initial=0))
    image_starts = [image * sum(areas) for image in range(batch)]

    down = op.output_height
    across = op.output_width
    taps = 2 * op.sampling_ratio  # pixels along each side of a bin
    chunks = _chunk_count(total, down * across * taps**2 * channels, max_gathered)
    bins_per_chunk = total // chunks * down * across
    return f"""roi_align (boxes, {", ".join(f"features{i}" for i in numbers)}) => (pooled) {{
        {constants(zero=0.0, unit=1.0, minus_one=-1.0, share=1 / op.sampling_ratio, last_axis=[2])}
        {constants(rows=[batch, -1, channels], table_shape=[-1, channels], box_shape=[total, 1, 4])}
        {constants(y_shape=[total, down, 1, taps, 1], x_shape=[total, 1, across, 1, taps])}
        {constants(per_box=[total, 1, 1, 1, 1], per_image=[batch, per_image])}
        {constants(pooled_shape=[batch, per_image, down, across, channels], tap_axis=[1])}
        {"".join(_pixel_rows(i) for i in numbers)}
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
        {_of_level("scale", "float", op.scales)}
        {_of_level("y_pixels", "float", heights)}
        {_of_level("x_pixels", "float", widths)}
        {_of_level("pitch", "int32", widths)}
        {_of_level("level_start", "int32", level_starts)}
        {_taps("y", down, op.sampling_ratio)}
        {_taps("x", across, op.sampling_ratio)}

        image_start = Constant <value = int32[{batch}, 1] {{{integers(image_starts)}}}> ()
        start_in_image = Reshape (level_start, per_image)
        start_in_table = Add (start_in_image, image_start)
        box_start = Reshape (start_in_table, per_box)
        box_pitch = Reshape (pitch, per_box)
        row_offsets = Mul (y_indices, box_pitch)
        row_starts = Add (row_offsets, box_start)
        all_indices = Add (row_starts, x_indices)
        exact_weights = Mul (y_weights, x_weights)
        all_weights = Cast <to = {levels[0].element_type}> (exact_weights)
        {_pooling(chunks, bins_per_chunk, taps**2, levels[0], by_matmul)}
        pooled = Reshape (parts, pooled_shape)
    }}"""
