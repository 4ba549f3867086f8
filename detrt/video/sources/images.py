"""Still and animated images, as a viewer would show them."""

import io
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps, ImageSequence

from detrt.core.canvas import Size
from detrt.core.detections import MAX_FRAME_PIXELS, Image, require_size
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.video.decoding.display import Orientation
from detrt.video.sources.colour import as_bgr, srgb_transform
from detrt.video.sources.losses import warn_once

# Most of these pass for a TIFF, whose first page is only a thumbnail.
RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"}

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF")  # whatever the suffix claims
_RARER_FORMATS = ("AVIF", "HEIF", "PPM", "JPEG2000")
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_EXIF_ORIENTATIONS = {
    2: Orientation(mirrored=True),
    3: Orientation(mirrored=True, inverted=True),
    4: Orientation(inverted=True),
    5: Orientation(transposed=True),
    6: Orientation(transposed=True, mirrored=True),
    7: Orientation(transposed=True, mirrored=True, inverted=True),
    8: Orientation(transposed=True, inverted=True),
}
# libjpeg's complaints that mean lost pixels. Cameras pad their files, so a few extraneous bytes mean nothing.
_JPEG_DAMAGE = re.compile(r"premature end|bad \w+ code|instead of RST|\d{3,} extraneous bytes before marker 0xd")
_LEAST_DELAY = 20  # milliseconds
_DEFAULT_DELAY = 100  # what browsers put in place of a shorter one


class Still(NamedTuple):
    image: Image
    damage: str = ""  # a message, if part of the picture is lost


@cache
def _rarer_formats() -> list[str]:
    """Loads their plugins, which takes a while, and names those that Pillow has."""
    import pillow_heif

    PIL.Image.init()
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return [name for name in _RARER_FORMATS if name in PIL.Image.OPEN]


def _identified(file: BinaryIO | Path) -> PIL.Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)  # we have our own limit
        with suppress(PIL.UnidentifiedImageError):
            return PIL.Image.open(file, formats=_FORMATS)
        return PIL.Image.open(file, formats=_rarer_formats())


def refuse_raw(name: object) -> None:
    if Path(str(name)).suffix.lower() in RAW_SUFFIXES:
        raise DetrtError(f"{name} is a camera's raw file. Develop it, and save it as JPEG or PNG.")


@contextmanager
def _opened(file: BinaryIO | Path, name: object) -> Iterator[PIL.Image.Image]:
    refuse_raw(name)
    try:
        with _identified(file) as picture:
            require_size(picture.size, name)
            yield picture
    except PIL.Image.DecompressionBombError as error:
        raise DetrtError(f"{name} is over the limit of {MAX_FRAME_PIXELS:,} pixels. Shrink it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, TypeError) as error:
        raise DetrtError(f"{name} is damaged or is not an image. Save it again as JPEG or PNG.") from error


def picture_kind(path: Path) -> Literal["image", "video"] | None:
    """By its content: "video" for an animation, and None for what is no picture."""
    with suppress(DetrtError), _opened(path, path) as picture:
        animated = picture.format in _ANIMATED_FORMATS and getattr(picture, "is_animated", False)
        return "video" if animated else "image"
    return None


def _orientation(picture: PIL.Image.Image) -> Orientation:
    return _EXIF_ORIENTATIONS.get(picture.getexif().get(ExifTags.Base.Orientation, 1), Orientation())


def upright_size(path: Path) -> Size:
    """The size that `read_image` would give, from the file's header alone."""
    with _opened(path, path) as picture:
        turned = picture.format != "TIFF" and _orientation(picture).transposed  # Pillow turns a TIFF's size itself
        return picture.size[::-1] if turned else picture.size


def _decode_jpeg(data: bytes, picture: PIL.Image.Image, name: object) -> Still:
    """simplejpeg gives Pillow's pixels with two copies fewer, and tells of damage that Pillow passes over."""
    damage = ""
    try:
        import simplejpeg

        image = simplejpeg.decode_jpeg(data, "BGR")
        if picture.mode == "RGB" and not srgb_transform(picture.info.get("icc_profile"), "RGB"):
            return Still(_orientation(picture).apply(image))
    except (ImportError, ValueError) as error:
        if _JPEG_DAMAGE.search(str(error)):
            damage = f"{name} is damaged: part of its picture is lost or displaced ({error}). Copy it again."
    ImageOps.exif_transpose(picture, in_place=True)
    return Still(as_bgr(picture, name), damage)


def decode_still(data: bytes, name: object) -> Still:
    with _opened(io.BytesIO(data), name) as picture:
        if picture.format in ("JPEG", "MPO"):  # an MPO's other pictures are previews, gain maps or the other eye's
            return _decode_jpeg(data, picture, name)
        count = getattr(picture, "n_frames", 1)
        if count > 1:
            warn_once(f"{name} has {count} pages or frames. One is used, and {count - 1} left out.")
        ImageOps.exif_transpose(picture, in_place=True)
        return Still(as_bgr(picture, name))


def decode_image(data: bytes, name: object) -> Image:
    """An image file's bytes as BGR pixels. Warns of damage, and gives what is left."""
    still = decode_still(data, name)
    if still.damage:
        warn_once(still.damage)
    return still.image


def read_image(path: Path) -> Image:
    require_file(path)
    return decode_image(path.read_bytes(), path)


def animation(path: Path) -> Generator[tuple[Image, float], None, None]:
    """Each frame, once, with the seconds for which it shows."""
    with _opened(path, path) as picture:
        for frame in ImageSequence.Iterator(picture):
            image = np.ascontiguousarray(_orientation(picture).apply(as_bgr(frame, path)))
            delay = frame.info.get("duration") or 0
            yield image, (delay if delay >= _LEAST_DELAY else _DEFAULT_DELAY) / 1000
