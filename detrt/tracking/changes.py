"""What changed in a scene: a cut from one frame to the next, or parts of it since the detector last looked."""

import cv2
import numpy as np

from detrt.core.detections import Image, size_of
from detrt.tracking.boxes import Floats, to_xyxy
from detrt.tracking.picture import Picture

_CUT_CONTRAST = 0.25  # at a cut, half the picture changes by this share of its standard deviation,
_CUT_DIFFERENCES = 1.5, 8  # within these grey levels
_CUT_CORRELATION = 0.5
_LONGEST_PAUSE = 5.0  # seconds from one frame to the next; after more, any change is a cut
_LEAST_CHANGE = 10  # grey levels
_SURE_CHANGE = 30  # is never noise, even if the whole picture differs, as it does when the camera turns
_NOISE_FACTOR = 8  # a change exceeds the median difference so many times
_TREMBLE = 0.2  # and this share of the contrast around it, which a trembling camera would cause
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_SPECK = np.ones((2, 2), np.uint8)  # a change that is smaller than this is noise
_FEWEST_PIXELS = 2  # of the thumbnail, once the specks are gone
_MARGIN = 1.4  # a box's shadow and limbs reach beyond it
_NEW_LIGHT = 25  # grey levels


def is_cut(before: Picture, after: Picture) -> bool:
    """Whether two pictures show different scenes. The same scene in another light is no cut."""
    if before.frame_size != after.frame_size:
        return True
    if after.time - before.time > _LONGEST_PAUSE:
        return bool(Changes(before, after))
    difference = _median(cv2.absdiff(before.outline, after.outline).ravel())
    least, most = _CUT_DIFFERENCES
    if difference < least or difference < min(_CUT_CONTRAST * before.outline.std(), most):
        return False
    first = before.outline - before.outline.mean()
    second = after.outline - after.outline.mean()
    return bool(np.vdot(first, second) <= _CUT_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


class Changes:
    """Where a picture differs from an earlier one by more than noise and a slow change of light."""

    def __init__(self, reference: Picture, picture: Picture) -> None:
        self._has_new_light = abs(cv2.mean(picture.outline)[0] - cv2.mean(reference.outline)[0]) > _NEW_LIGHT
        self._changed = _changed_pixels(reference.thumbnail, picture.thumbnail)
        self._scale = np.divide(size_of(picture.thumbnail), picture.frame_size, dtype=np.float32)

    def __bool__(self) -> bool:
        return bool(self._has_new_light or cv2.countNonZero(self._changed) >= _FEWEST_PIXELS)

    def ignore(self, boxes: Floats) -> None:
        for part in self._parts(boxes * np.float32([1, 1, _MARGIN, _MARGIN])):
            part[:] = 0

    def shares(self, boxes: Floats) -> Floats:
        """How much of each box has changed. One that lies outside the picture has changed whole."""
        return np.array([part.mean() if part.size else 1 for part in self._parts(boxes)], np.float32)

    def _parts(self, boxes: Floats) -> list[Image]:
        corners = (to_xyxy(boxes) * np.tile(self._scale, 2)).clip(0).astype(int).tolist()
        return [self._changed[top : bottom + 1, left : right + 1] for left, top, right, bottom in corners]


def _changed_pixels(before: Image, after: Image) -> Image:
    sample_before = before[::6, ::6].astype(np.float32).ravel()
    sample_after = after[::6, ::6].astype(np.float32).ravel()
    gain = _median((sample_after + 1) / (sample_before + 1))
    offset = _median(sample_after - gain * sample_before)
    noise = _median(np.abs(sample_after - gain * sample_before - offset))

    relit = cv2.addWeighted(before, gain, before, 0, offset)
    threshold = min(max(_NOISE_FACTOR * noise, _LEAST_CHANGE), _SURE_CHANGE)
    contrast = cv2.morphologyEx(relit, cv2.MORPH_GRADIENT, _NEIGHBOURS)
    difference = cv2.addWeighted(cv2.absdiff(relit, after), 1, contrast, -_TREMBLE, 0)
    _, changed = cv2.threshold(difference, threshold, 1, cv2.THRESH_BINARY)
    return cv2.erode(changed, _SPECK)


def _median(values: Floats) -> float:
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])
