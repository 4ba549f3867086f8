import io
import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import pytest

from detrt.core.errors import DetrtError
from detrt.core.files import SAMPLE_PHOTO
from detrt.video.sources import decode_image

RGB = np.kron(
    np.array([[(255, 0, 0), (0, 255, 0), (0, 0, 255)], [(0,) * 3, (128,) * 3, (255,) * 3]]), np.ones((16, 16, 1))
)
RGB = RGB.astype(np.uint8)
# What a camera stores, for each orientation, of a scene that it saw upright.
STORED = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1], RGB.swapaxes(0, 1), np.rot90(RGB)]
STORED += [np.rot90(RGB, 2).swapaxes(0, 1), np.rot90(RGB, 3)]


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def assert_shows(data, rgb):
    image = decode_image(data, "it")
    assert (image.dtype, image.shape, image.flags.writeable) == (np.uint8, rgb.shape, True)
    np.testing.assert_allclose(image[8::16, 8::16, ::-1], rgb[8::16, 8::16], atol=6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_comes_out_upright(kind):
    for orientation, pixels in enumerate(STORED, 1):
        exif = PIL.Image.Exif()
        exif[274] = orientation
        assert_shows(saved(PIL.Image.fromarray(pixels), kind, exif=exif, lossless=True), RGB)


@pytest.mark.parametrize(("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("LA", "PNG"), ("1", "BMP")])
def test_every_mode_gives_bgr(mode, kind):
    picture = PIL.Image.fromarray(RGB).convert(mode)
    assert_shows(saved(picture, kind), np.asarray(picture.convert("RGB")))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bits_are_scaled_and_not_clipped(suffix):
    deep = RGB.astype(np.uint16) * 257
    assert_shows(cv2.imencode(suffix, deep[..., ::-1])[1].tobytes(), RGB)
    assert_shows(cv2.imencode(suffix, deep[..., 0])[1].tobytes(), RGB[..., [0, 0, 0]])


def test_what_is_transparent_is_white():
    alpha = np.where(np.arange(48) < 16, 0, 255).astype(np.uint8)[None].repeat(32, 0)
    assert_shows(saved(PIL.Image.fromarray(np.dstack([RGB, alpha])), "PNG"), np.where(alpha[..., None], RGB, 255))


def test_a_photo_is_the_same_with_a_trailer_and_refused_when_cut():
    data = SAMPLE_PHOTO.read_bytes()
    np.testing.assert_array_equal(decode_image(data + b"a phone's trailer", "it"), decode_image(data, "it"))
    with pytest.raises(DetrtError, match="it is damaged"):
        decode_image(data[: len(data) // 2], "it")


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(PIL.Image.new("L", (1, 1)), "PNG"))
    struct.pack_into(">II", data, 16, side, side)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    with pytest.raises(DetrtError, match="over the limit of 134,217,728 pixels"):
        decode_image(bytes(data), "it")
