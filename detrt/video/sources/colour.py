"""A still image's pixels, in the colours that a viewer shows."""

import io
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import PIL.Image

from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.video.decoding import hdr

_SAME = 2  # levels by which a profile may move a colour and still count as sRGB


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
    colours = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).transpose(1, 2, 0).astype(np.uint8)
    probe = PIL.Image.fromarray(colours).convert(mode)
    moved = cv2.absdiff(np.asarray(transform.apply(probe)), np.asarray(probe.convert("RGB")))
    return transform if moved.max() > _SAME else None


def as_bgr(picture: PIL.Image.Image, name: object) -> Image:
    profile = picture.info.get("icc_profile")
    coding = picture.info.get("nclx_profile") or {}  # HEIF's other way to state its colours
    sixteen_bits = picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))
    if sixteen_bits:  # Pillow would clip these to white
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise DetrtError(f"{name} has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.has_transparency_data:  # what lies under transparent pixels is not part of the picture
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if picture.mode not in ("RGB", "CMYK", "L"):
        picture = picture.convert("RGB")
    if transform := srgb_transform(profile, picture.mode):
        picture = transform.apply(picture)
    image = cv2.cvtColor(np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB")), cv2.COLOR_RGB2BGR)
    transfer = coding.get("transfer_characteristics", 0)
    primaries = coding.get("color_primaries", 0)
    if not profile and hdr.needs_mapping(transfer, primaries):
        return hdr.to_screen(image.astype(np.uint16) * np.uint16(257), transfer, primaries)
    return image
