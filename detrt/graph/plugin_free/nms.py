"""BatchedNMS in standard operators."""

import itertools
import math
from collections.abc import Sequence

from detrt.core.operators import BatchedNMS
from detrt.graph.model import TensorType
from detrt.graph.plugin_free.syntax import constants, integers, sides

MAX_ROUNDS = 128  # for more boxes than this, the matrix of overlaps is faster
MAX_MATRIX_CELLS = 1 << 25  # overlaps of one image
NMS_BLOCK = 256  # candidates that are settled together
NMS_PASSES = 32  # over each block. Photos and videos have needed up to 17, and a black frame 20


def _overlaps(a: str, b: str, result: str) -> str:
    """IoU > iou between two sets of boxes that broadcast, each given as x1, y1, x2, y2 and area."""
    r = f"{result}_"
    return f"""
        {r}right = Min ({a}x2, {b}x2)
        {r}left = Max ({a}x1, {b}x1)
        {r}bottom = Min ({a}y2, {b}y2)
        {r}top = Max ({a}y1, {b}y1)
        {r}signed_width = Sub ({r}right, {r}left)
        {r}signed_height = Sub ({r}bottom, {r}top)
        {r}width = Relu ({r}signed_width)
        {r}height = Relu ({r}signed_height)
        {r}shared = Mul ({r}width, {r}height)
        {r}areas = Add ({a}area, {b}area)
        {r}either = Sub ({r}areas, {r}shared)
        {r}ratio = Div ({r}shared, {r}either)
        {result} = Greater ({r}ratio, iou)"""


def _take_boxes(boxes: str, index: str, shape: Sequence[int], result: str) -> str:
    """Picks from `boxes` [X, N, 4] those at `index` [X, K]. `shape` is X, K."""
    return f"""
        {constants(**{f"{result}_column": [*shape, 1], f"{result}_shape": [*shape, 4]})}
        {result}_index = Reshape ({index}, {result}_column)
        {result}_indices = Expand ({result}_index, {result}_shape)
        {result} = GatherElements <axis = 1> ({boxes}, {result}_indices)"""


def _by_rounds(batch: int, groups: int, n: int, k: int) -> str:
    """K times: take the best box left, and strike out those of its group that it overlaps."""
    return f"""
        {constants(by_image=[batch, groups * n, 4], flat=[batch, groups * n], slots=[k, batch])}
        {constants(grid=[batch, groups, n, 1], point=[batch, 1, 1, 1], point_box=[batch, 1, 1, 4])}
        {constants(group_shape=[1, groups, 1, 1], member_shape=[1, 1, n, 1])}
        group_list = Constant <value_ints = {list(range(groups))}> ()
        member_list = Constant <value_ints = {list(range(n))}> ()
        group_ids = Reshape (group_list, group_shape)
        member_ids = Reshape (member_list, member_shape)
        flat_boxes = Reshape (boxes, by_image)
        {sides("boxes", "all_", 3)}
        eligible = Greater (scores, floor)
        eligible_scores = Where (eligible, scores, floor)
        start = Reshape (eligible_scores, flat)
        rounds = Constant <value_int = {k}> ()
        leftover, round_scores, round_picks = Loop (rounds, "", start) <body = one_round (
            int64 step, bool go, float[{batch}, {groups * n}] remaining
        ) => (bool go_on, float[{batch}, {groups * n}] fewer, float[{batch}, 1] score, int64[{batch}, 1] pick) {{
            go_on = Constant <value = bool {{1}}> ()
            score, pick = TopK (remaining, one)
            {_take_boxes("flat_boxes", "pick", (batch, 1), "picked")}
            picked_box = Reshape (picked, point_box)
            {sides("picked_box", "picked_", 3)}
            {_overlaps("all_", "picked_", "overlapping")}
            at = Reshape (pick, point)
            at_group = Div (at, n)
            group_start = Mul (at_group, n)
            at_member = Sub (at, group_start)
            same_group = Equal (group_ids, at_group)
            same_member = Equal (member_ids, at_member)
            beaten = Or (overlapping, same_member)
            struck = And (beaten, same_group)
            flat_struck = Reshape (struck, flat)
            fewer = Where (flat_struck, floor, remaining)
        }}>
        settled = Constant <value = bool[{batch}] {{{integers([1] * batch)}}}> ()
        slot_scores = Reshape (round_scores, slots)
        slot_picks = Reshape (round_picks, slots)
        top_scores = Transpose <perm = [1, 0]> (slot_scores)
        picks = Transpose <perm = [1, 0]> (slot_picks)"""


def _unbeaten(start: str, alive: str, beats: str, result: str) -> str:
    """Clears the flags in `start` [X, 1, M] of the boxes that are suppressed by one that is `alive` [X, 1, N].

    `beats` [X, M, N] says which box would suppress which. Flags are floats, 0 or 1.
    """
    return f"""
        {result}_threats = Where ({beats}, {alive}, zero)
        {result}_column = ReduceMax ({result}_threats, two)
        {result}_hits = Transpose <perm = [0, 2, 1]> ({result}_column)
        {result}_signed = Sub ({start}, {result}_hits)
        {result} = Relu ({result}_signed)"""


def _settle_block(block: int, first: int, end: int) -> str:
    """Greedy NMS of the sorted candidates from `first` to `end`, given those that earlier blocks kept.

    A pass keeps the boxes that no survivor of the last pass beats. Pass t settles the t best boxes at least, so a
    pass that changes nothing has reached the result of greedy NMS.
    """
    b = f"block{block}_"
    text = f"""
        {constants(**{f"{b}first": [first], f"{b}end": [end]})}
        {b}worse = Slice (sorted, {b}first, {b}end, one)
        {sides(f"{b}worse", f"{b}worse_", 2)}
        {b}valid = Slice (valid_rows, {b}first, {b}end, two)
        {b}rivals = Slice (across, {b}first, {b}end, two)
        {sides(f"{b}rivals", f"{b}rival_", 1)}
        {_overlaps(f"{b}worse_", f"{b}rival_", f"{b}overlapping")}
        {b}rank = Constant <value = int32[1, 1, {end - first}] {{{integers(range(end - first))}}}> ()
        {b}own_rank = Transpose <perm = [0, 2, 1]> ({b}rank)
        {b}ahead = Less ({b}rank, {b}own_rank)
        {b}beats = And ({b}overlapping, {b}ahead)"""
    start = f"{b}valid"
    if block > 0:
        start = f"{b}start"
        text += f"""
        {b}earlier = Slice (across, origin, {b}first, two)
        {sides(f"{b}earlier", f"{b}earlier_", 1)}
        {_overlaps(f"{b}worse_", f"{b}earlier_", f"{b}covered")}
        {b}earlier_kept = Concat <axis = 2> ({", ".join(f"block{i}_kept" for i in range(block))})
        {_unbeaten(f"{b}valid", f"{b}earlier_kept", f"{b}covered", start)}"""
    passes = min(NMS_PASSES, end - first)
    states = [start, *(f"{b}pass{i}" for i in range(1, passes)), f"{b}kept"]
    for before, after in itertools.pairwise(states):
        text += _unbeaten(start, before, f"{b}beats", after)
    return f"""{text}
        {b}change = Sub ({states[-1]}, {states[-2]})"""


def _by_matrix(batch: int, groups: int, n: int, k: int) -> str:
    """Sorts each group, and settles it block by block in a fixed number of passes over the block's overlaps."""
    rows = batch * groups
    blocks = math.ceil(n / NMS_BLOCK)
    edges = [n * block // blocks for block in range(blocks + 1)]
    settle_blocks = "".join(_settle_block(block, edges[block], edges[block + 1]) for block in range(blocks))
    return f"""
        {constants(by_group=[rows, n], group_boxes=[rows, n, 4], row=[rows, 1, n], origin=[0], two=[2])}
        {constants(by_image=[batch, groups * n, 4], flat=[batch, groups * n], k=[k])}
        eligible = Greater (scores, floor)
        eligible_scores = Where (eligible, scores, floor)
        group_scores = Reshape (eligible_scores, by_group)
        sorted_scores, order = TopK (group_scores, n)
        unsorted = Reshape (boxes, group_boxes)
        {_take_boxes("unsorted", "order", (rows, n), "sorted")}
        across = Transpose <perm = [0, 2, 1]> (sorted)
        score_rows = Reshape (sorted_scores, row)
        is_valid = Greater (score_rows, floor)
        valid_rows = Cast <to = 1> (is_valid)
        {settle_blocks}
        changes = Concat <axis = 2> ({", ".join(f"block{block}_change" for block in range(blocks))})
        flat_changes = Reshape (changes, flat)
        distances = Abs (flat_changes)
        largest = ReduceMax <keepdims = 0> (distances, one)
        settled = Equal (largest, zero)
        kept = Concat <axis = 2> ({", ".join(f"block{block}_kept" for block in range(blocks))})
        is_kept = Greater (kept, zero)
        kept_scores = Where (is_kept, score_rows, floor)
        flat_scores = Reshape (kept_scores, flat)
        top_scores, picks = TopK (flat_scores, k)
        flat_boxes = Reshape (sorted, by_image)"""


def nms_graph(op: BatchedNMS, inputs: Sequence[TensorType]) -> str:
    """The operator as a graph in ONNX's text syntax, for `n` candidates in each group and `k` results.

    It has one more output than the operator: `settled` [B], false where the passes were too few.
    """
    batch, groups, n = inputs[1].shape
    k = op.max_output
    # Rounds cost K small steps and are always exact; the matrix costs the same whatever K is.
    cells = groups * n * n
    if k <= MAX_ROUNDS or cells > MAX_MATRIX_CELLS:
        select = _by_rounds(batch, groups, n, k)
    else:
        select = _by_matrix(batch, groups, n, k)
    return f"""nms (boxes, scores) => (best_boxes, best_scores, best_groups, count, settled) {{
        {constants(iou=op.iou_threshold, floor=op.score_threshold, zero=0.0, one=[1], n=[n], column=[batch, k, 1])}
        {select}
        {_take_boxes("flat_boxes", "picks", (batch, k), "top_boxes")}
        valid = Greater (top_scores, floor)
        valid_column = Reshape (valid, column)
        best_boxes = Where (valid_column, top_boxes, zero)
        best_scores = Where (valid, top_scores, zero)
        ones = Cast <to = 6> (valid)
        wide_groups = Div (picks, n)
        top_groups = Cast <to = 6> (wide_groups)
        best_groups = Mul (top_groups, ones)
        count = ReduceSum <keepdims = 0> (ones, one)
    }}"""
