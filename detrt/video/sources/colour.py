"""A still image's pixels, in the colours that a viewer shows."""

import io
import itertools
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import PIL.Image

from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.video.decoding import hdr

_SRGB_TOLERANCE = 2  # levels by which a profile may move a colour and still count as sRGB


@lru_cache(maxsize=16)
def srgb_transform(profile: bytes | None, mode: str) -> Any:
    """From an embedded ICC profile. None if there is none, if it is sRGB, or if it is unusable, as viewers have it."""
    if not profile:
        return None
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = range(0, 256, 51)
    colours = np.array([list(itertools.product(levels, repeat=3))], np.uint8)  # [1, 216, 3]
    probe = PIL.Image.fromarray(colours).convert(mode)
    moved = cv2.absdiff(np.asarray(transform.apply(probe)), np.asarray(probe.convert("RGB")))
    return transform if moved.max() > _SRGB_TOLERANCE else None


def _opaque_8_bit(picture: PIL.Image.Image, name: object) -> PIL.Image.Image:
    """In RGB, CMYK or grey."""
    sixteen_bits = picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))
    if sixteen_bits:  # Pillow would clip these to white
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise DetrtError(f"{name} has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.has_transparency_data:  # what lies under transparent pixels is not part of the picture
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode in ("RGB", "CMYK", "L") else picture.convert("RGB")


def as_bgr(picture: PIL.Image.Image, name: object) -> Image:
    """8-bit sRGB, in OpenCV's order. `name` is for messages."""
    profile = picture.info.get("icc_profile")
    coding = picture.info.get("nclx_profile") or {}  # HEIF's other way to state its colours
    picture = _opaque_8_bit(picture, name)
    if transform := srgb_transform(profile, picture.mode):
        picture = transform.apply(picture)
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    image = cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR)
    transfer = coding.get("transfer_characteristics", 0)
    primaries = coding.get("color_primaries", 0)
    if not profile and hdr.needs_mapping(transfer, primaries):
        sixteen_bits = image.astype(np.uint16) * np.uint16(257)
        return hdr.to_screen(sixteen_bits, transfer, primaries)
    return image
