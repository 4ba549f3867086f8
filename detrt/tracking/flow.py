"""How the camera and each box moved between two pictures, by Lucas-Kanade optical flow on a few points."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from detrt.tracking.boxes import Floats, contain, grid, points_in
from detrt.tracking.picture import Picture

BOX_POINTS = grid(3, 4, 0.4, 0.6)  # the middle of a box, since its corners show the background
CAMERA_POINTS = grid(7, 4, 0.85, 0.8)
WINDOW = 8  # OpenCV works on eight pixels at a time
PYRAMID_LEVELS = 2
_WHEN_TO_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03)
_LEAST_TEXTURE = 1e-4
WORST_RESIDUAL = 16.0  # grey levels by which a point's window may differ where it was found
AGREEMENT = 0.5  # pixels of the picture within which a point moves with its box
AGREEMENT_SHARE = 0.3  # plus this share of the box's own shift
GROWTH_DAMPING = 30.0  # square pixels of the picture: points that lie this close say little of a box's scale
LEAST_SUPPORT = 0.3  # to carry a box with no velocity to fall back on
_FEWEST_CAMERA_POINTS = 5
_STILL_PIXELS = 0.08
STILL = np.eye(2, 3, dtype=np.float32)


@dataclass(frozen=True)
class Flow:
    camera: Floats  # [2, 3]: the background's affine motion, in the frame's pixels
    shift: Floats  # [N, 2]: of each box's centre
    growth: Floats  # [N]: the logarithm of each box's change of scale
    support: Floats  # [N]: the share of each box's points that agree on this


def measure_flow(before: Picture, after: Picture, boxes: Floats, guess: Floats, usable: NDArray[np.bool_]) -> Flow:
    """`guess` [N, 2] is each box's expected shift, and `usable` [N, P] picks among its BOX_POINTS."""
    frame = np.array([[0.5, 0.5, 1, 1]], np.float32) * np.tile(np.float32(before.frame_size), 2)
    background = points_in(frame, CAMERA_POINTS)[0]
    background = background[~contain(boxes, background).any(1)]
    points = points_in(boxes, BOX_POINTS)
    expected = points + guess[:, None]

    starts = np.concatenate([background, points[usable]])
    ends, found = _follow(before, after, starts, np.concatenate([background, expected[usable]]))

    first = len(background)
    camera = _camera_motion(background[found[:first]], ends[:first][found[:first]], before.scale[0])
    shifts = np.zeros_like(points)
    shifts[usable] = ends[first:] - starts[first:]
    followed = np.zeros_like(usable)
    followed[usable] = found[first:]
    return _box_motion(camera, boxes, shifts, followed, before.scale[0])


def carry_back(later: Picture, earlier: Picture, boxes: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Where `boxes` were in the earlier picture, and which of them could be followed there."""
    points = points_in(boxes, BOX_POINTS)
    starts = points.reshape(-1, 2)
    ends, found = _follow(later, earlier, starts, starts)
    flow = _box_motion(STILL, boxes, ends.reshape(points.shape) - points, found.reshape(len(boxes), -1), later.scale[0])
    carried = np.hstack([boxes[:, :2] + flow.shift, boxes[:, 2:] * np.exp(flow.growth)[:, None]])
    return carried, flow.support >= LEAST_SUPPORT


def shifted_by(camera: Floats, points: Floats) -> Floats:
    """How far the camera's motion shifts each of `points`."""
    return points @ camera[:, :2].T + camera[:, 2] - points


def _follow(before: Picture, after: Picture, starts: Floats, expected: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Where the points went, and which of them were found."""
    if not len(starts):
        return starts, np.zeros(0, bool)
    ends, status, residual = cv2.calcOpticalFlowPyrLK(
        before.grey,
        after.grey,
        starts * before.scale,
        expected * before.scale,
        winSize=(WINDOW, WINDOW),
        maxLevel=PYRAMID_LEVELS,
        criteria=_WHEN_TO_STOP,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        minEigThreshold=_LEAST_TEXTURE,
    )
    found = (status.ravel() == 1) & (residual.ravel() < WORST_RESIDUAL)
    return ends / before.scale, found


def _camera_motion(starts: Floats, ends: Floats, scale: float) -> Floats:
    if len(starts) < _FEWEST_CAMERA_POINTS:
        return STILL
    unmoved = np.abs(ends - starts).max(1) * scale < _STILL_PIXELS
    if 2 * unmoved.sum() >= len(starts):
        return STILL
    motion, inliers = cv2.estimateAffinePartial2D(starts, ends, ransacReprojThreshold=1 / scale, maxIters=40)
    if motion is None or inliers.sum() < _FEWEST_CAMERA_POINTS:
        return STILL
    return motion.astype(np.float32)


def _box_motion(camera: Floats, boxes: Floats, shifts: Floats, followed: NDArray[np.bool_], scale: float) -> Flow:
    """The median shift, and then a shift and a scale that are fitted to the points near it."""
    median = _median(shifts, followed)  # [N, 2]
    deviations = shifts - median[:, None]  # [N, P, 2]
    tolerance = AGREEMENT / scale + AGREEMENT_SHARE * np.hypot(*median.T)
    agree = followed & (np.hypot(deviations[..., 0], deviations[..., 1]) < tolerance[:, None])
    weights = (agree / np.maximum(agree.sum(1, keepdims=True), 1, dtype=np.float32))[..., None]

    offsets = BOX_POINTS * boxes[:, None, 2:]  # from each box's centre
    middle = (weights * offsets).sum(1)
    offsets -= middle[:, None]
    spread = (weights * offsets**2).sum((1, 2))
    growth = (weights * offsets * deviations).sum((1, 2)) / (spread + GROWTH_DAMPING / scale**2)
    shift = median + (weights * deviations).sum(1) - growth[:, None] * middle
    return Flow(camera, shift, growth, agree.mean(1, dtype=np.float32))


def _median(values: Floats, valid: NDArray[np.bool_]) -> Floats:
    """Of the valid among each box's `values` [N, P, 2]. With none, it is zero."""
    counts = valid.sum(1)
    ordered = np.sort(np.where(valid[..., None], values, np.inf), 1)
    ordered[counts == 0] = 0
    rows = np.arange(len(values))
    return (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2
