"""HDR and wide-gamut pictures, as an ordinary screen shows them.

Transfer functions and primaries go by their numbers in ITU-T H.273, as FFmpeg and HEIF give them.
"""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Image

PQ = 16
HLG = 18
_BT2020 = 9
_DISPLAY_P3 = 12

_TO_BT709 = {  # from linear RGB
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_LUMINANCE = np.array([[0.0593, 0.6780, 0.2627]], np.float32)  # of BT.2020's B, G and R
_WHITE_NITS = 203  # of paper, by BT.2408. Light is counted in this unit.
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_SCREEN_GAMMA = 2.4  # BT.1886
_KNEE = 0.8  # light above this is compressed, so that highlights keep some detail
_BRIGHTEST = 4  # light above this is white
_LEVELS = 1 << 16
_PIXELS_AT_ONCE = 1 << 15  # so that the steps work within the cache


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries == _BT2020


@cache
def _light_by_signal(transfer: int) -> NDArray[np.float32]:
    """BT.2100's curves. HLG's gives the scene's light, from 0 to 1."""
    signal = np.linspace(0, 1, _LEVELS)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = 10_000 * ratio ** (1 / 0.1593017578125) / _WHITE_NITS
    elif transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        light = signal**_SCREEN_GAMMA
    return light.astype(np.float32)


@cache
def _pixel_by_light(highlights: bool) -> Image:
    light = np.linspace(0, _BRIGHTEST, _LEVELS)
    if highlights:
        excess = np.maximum(light - _KNEE, 0)
        light = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    return np.round(255 * np.minimum(light, 1) ** (1 / _SCREEN_GAMMA)).astype(np.uint8)


def to_screen(signal: NDArray[np.uint16], transfer: int, primaries: int) -> Image:
    """8-bit BGR from 16-bit BGR."""
    gamut = np.flip(_TO_BT709.get(primaries, np.eye(3)))  # for BGR
    to_levels = gamut * (_LEVELS - 1) / _BRIGHTEST
    pixel_by_light = _pixel_by_light(highlights=transfer in (PQ, HLG))
    image = np.empty(signal.shape, np.uint8)
    rows = max(_PIXELS_AT_ONCE // signal.shape[1], 1)
    for top in range(0, len(signal), rows):
        light = _light_by_signal(transfer).take(signal[top : top + rows])
        if transfer == HLG:
            gain = cv2.transform(light, _LUMINANCE) ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
            light *= cv2.merge([gain] * 3)
        levels = cv2.transform(light, to_levels).clip(0, _LEVELS - 1).astype(np.uint16)
        image[top : top + rows] = pixel_by_light.take(levels)
    return image
