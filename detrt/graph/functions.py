"""Bodies for the two detection operators, in standard ONNX, so that an exported file runs anywhere."""

from collections.abc import Sequence
from dataclasses import fields

import onnx
import onnx.parser

from detrt.core.operators import DOMAIN, OPSET, MultiLevelRoIAlign
from detrt.graph.model import attributes, detection_nodes

_HEADER = f'<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>'

_ROI_ALIGN_SIGNATURE = f"MultiLevelRoIAlign <{', '.join(field.name for field in fields(MultiLevelRoIAlign))}>"

_NMS = """
BatchedNMS <iou_threshold, score_threshold, max_output> (boxes, scores)
    => (best_boxes, best_scores, best_groups, count) {
    iou = Constant <value_float: float = @iou_threshold> ()
    floor = Constant <value_float: float = @score_threshold> ()
    limit = Constant <value_int: int = @max_output> ()
    zero = Constant <value_float = 0.0> ()
    zero_index = Constant <value_int = 0> ()
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    k = Reshape (limit, one)
    n = Shape <start = 2> (scores)

    # Each group is one image with one class, since NonMaxSuppression shares boxes between classes.
    any = Constant <value_ints = [-1]> ()
    four = Constant <value_ints = [4]> ()
    box_shape = Concat <axis = 0> (any, n, four)
    score_shape = Concat <axis = 0> (any, one, n)
    group_boxes = Reshape (boxes, box_shape)
    group_scores = Reshape (scores, score_shape)
    selected = NonMaxSuppression (group_boxes, group_scores, k, iou, floor)
    selected_scores = GatherND (group_scores, selected)
    group_shape = Shape (group_scores)
    nothing = Expand (floor, group_shape)
    kept = ScatterND (nothing, selected, selected_scores)

    flat_kept_shape = Constant <value_ints = [0, -1]> ()
    shape = Shape (scores)
    image_kept = Reshape (kept, shape)
    flat_kept = Reshape (image_kept, flat_kept_shape)
    top_scores, top = TopK (flat_kept, k)
    valid = Greater (top_scores, floor)
    best_scores = Where (valid, top_scores, zero)
    top_groups = Div (top, n)
    valid_groups = Where (valid, top_groups, zero_index)
    best_groups = Cast <to = 6> (valid_groups)
    ones = Cast <to = 6> (valid)
    count = ReduceSum <keepdims = 0> (ones, one)

    flat_box_shape = Constant <value_ints = [0, -1, 4]> ()
    flat_boxes = Reshape (boxes, flat_box_shape)
    top_column = Unsqueeze (top, two)
    top_boxes = GatherND <batch_dims = 1> (flat_boxes, top_column)
    valid_column = Unsqueeze (valid, two)
    best_boxes = Where (valid_column, top_boxes, zero)
}
"""


def _roi_align(scales: Sequence[float]) -> str:
    """Sorts the boxes by level, so that each is pooled once, then restores their order."""

    def each(pattern: str, separator: str = ", ") -> str:
        """`pattern` once for each level, with that level's number as {i} and its scale as {scale}."""
        return separator.join(pattern.format(i=i, scale=scale) for i, scale in enumerate(scales))

    pool = """
        pooled{i} = RoiAlign <
            coordinate_transformation_mode = "output_half_pixel", spatial_scale = {scale:.9e},
            output_height: int = @output_height, output_width: int = @output_width,
            sampling_ratio: int = @sampling_ratio
        > (features{i}, boxes{i}, images{i})"""
    return f"""
    {_ROI_ALIGN_SIGNATURE} (boxes, {each("features{i}")}) => (pooled) {{
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        rows = Constant <value_ints = [-1, 4]> ()
        flat = Reshape (boxes, rows)
        x1, y1, x2, y2 = Split <axis = 1, num_outputs = 4> (flat)
        width = Sub (x2, x1)
        height = Sub (y2, y1)
        area = Mul (width, height)
        min_areas = Constant <value_floats: floats = @min_areas> ()
        reaches = GreaterOrEqual (area, min_areas)
        steps = Cast <to = 7> (reaches)
        levels = Constant <value_ints = [{each("{i}")}]> ()
        reached = Mul (steps, levels)
        level_column = ReduceMax (reached, one)
        level = Squeeze (level_column, one)

        total = Shape <end = 1> (flat)
        sorted_level, order = TopK <largest = 0> (level, total)
        places, undo = TopK <largest = 0> (order, total)
        member = Equal (level_column, levels)
        members = Cast <to = 7> (member)
        counts = ReduceSum <keepdims = 0> (members, zero)
        per_image = Shape <start = 1, end = 2> (boxes)
        images = Div (order, per_image)
        sorted_boxes = Gather (flat, order)
        {each("boxes{i}")} = Split (sorted_boxes, counts)
        {each("images{i}")} = Split (images, counts)
        {each(pool, "")}
        joined = Concat <axis = 0> ({each("pooled{i}")})
        channels_last = Transpose <perm = [0, 2, 3, 1]> (joined)
        slots = Shape <end = 2> (boxes)
        undo_by_image = Reshape (undo, slots)
        pooled = Gather (channels_last, undo_by_image)
    }}"""


def _max_pool(op: MultiLevelRoIAlign) -> str:
    """Puts the number of its image before each box, as MaxRoiPool wants it."""
    return f"""
    {_ROI_ALIGN_SIGNATURE} (boxes, features) => (pooled) {{
        zero = Constant <value_float = 0.0> ()
        step = Constant <value_float = 1.0> ()
        one = Constant <value_ints = [1]> ()
        column = Constant <value_ints = [-1, 1, 1]> ()
        rows = Constant <value_ints = [-1, 5]> ()
        batch = Shape <end = 1> (boxes)
        slots = Shape <end = 2> (boxes)
        last = Squeeze (batch)
        limit = Cast <to = 1> (last)
        numbers = Range (zero, limit, step)
        image_column = Reshape (numbers, column)
        column_shape = Concat <axis = 0> (slots, one)
        images = Expand (image_column, column_shape)
        tagged = Concat <axis = 2> (images, boxes)
        rois = Reshape (tagged, rows)
        planar = MaxRoiPool <
            pooled_shape = [{op.output_height}, {op.output_width}], spatial_scale = {op.scales[0]:.9e}
        > (features, rois)
        channels_last = Transpose <perm = [0, 2, 3, 1]> (planar)
        each_box = Shape <start = 1> (channels_last)
        shape = Concat <axis = 0> (slots, each_box)
        pooled = Reshape (channels_last, shape)
    }}"""


def attach_functions(model: onnx.ModelProto) -> None:
    """Adds the definition of each detection operator that `model` uses."""
    examples = {node.op_type: node for node in detection_nodes(model)}
    for node in examples.values():
        model.functions.append(onnx.parser.parse_function(_HEADER + _body_for(node)))


def _body_for(node: onnx.NodeProto) -> str:
    if node.op_type != MultiLevelRoIAlign.__name__:
        return _NMS
    op = MultiLevelRoIAlign(**attributes(node))
    return _max_pool(op) if op.max_pooling else _roi_align(op.scales)


def attach_own_function(model: onnx.ModelProto, node: onnx.NodeProto, body: str) -> onnx.FunctionProto:
    """Makes `node` call a new function that no other node shares, and returns it. `body` is in ONNX's text syntax."""
    function = onnx.parser.parse_function(_HEADER + body)
    function.name = f"{function.name}_{len(model.functions)}"
    node.op_type = function.name
    del node.attribute[:]
    model.functions.append(function)
    return model.functions[-1]  # protobuf has stored a copy
