"""What changed in a scene: a cut from one frame to the next, or parts of it since the detector last looked."""

import cv2
import numpy as np

from detrt.core.detections import size_of
from detrt.tracking.boxes import Floats, to_xyxy
from detrt.tracking.picture import Picture

_CUT_DIFFERENCE = 12  # grey levels, on average
_CUT_CORRELATION = 0.5
_LEAST_CHANGE = 10  # grey levels
_NOISE_FACTOR = 6  # a change exceeds the median difference so many times
_FEWEST_PIXELS = 4  # of the thumbnail
_MARGIN = 1.4  # a box's shadow and limbs reach beyond it
_NEW_LIGHT = 25  # grey levels


def is_cut(before: Picture, after: Picture) -> bool:
    """Whether two pictures show different scenes. The same scene in another light is no cut."""
    if before.frame_size != after.frame_size:
        return True
    if cv2.norm(before.outline, after.outline, cv2.NORM_L1) < _CUT_DIFFERENCE * before.outline.size:
        return False
    correlation = cv2.matchTemplate(before.outline, after.outline, cv2.TM_CCOEFF_NORMED)
    return bool(correlation[0, 0] < _CUT_CORRELATION)


def has_changed(reference: Picture, picture: Picture, ignored: Floats) -> bool:
    """Whether anything outside the `ignored` boxes differs by more than noise and a slow change of light."""
    before = reference.thumbnail
    after = picture.thumbnail
    sample_before = before[::6, ::6].astype(np.float32).ravel()
    sample_after = after[::6, ::6].astype(np.float32).ravel()
    gain = _median((sample_after + 1) / (sample_before + 1))
    offset = _median(sample_after - gain * sample_before)
    noise = _median(np.abs(sample_after - gain * sample_before - offset))
    if abs(_median(sample_after - sample_before)) > _NEW_LIGHT:
        return True

    relit = cv2.addWeighted(before, gain, before, 0, offset)
    threshold = max(_LEAST_CHANGE, _NOISE_FACTOR * noise)
    _, changed = cv2.threshold(cv2.absdiff(relit, after), threshold, 1, cv2.THRESH_BINARY)
    scale = np.divide(size_of(after), picture.frame_size, dtype=np.float32)
    corners = to_xyxy(ignored * np.float32([1, 1, _MARGIN, _MARGIN])) * np.tile(scale, 2)
    for left, top, right, bottom in corners.clip(0).astype(int).tolist():
        changed[top : bottom + 1, left : right + 1] = 0
    return bool(cv2.countNonZero(changed) >= _FEWEST_PIXELS)


def _median(values: Floats) -> float:
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])
