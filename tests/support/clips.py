"""Videos as cameras and recorders write them, made from pictures whose look is known."""

from fractions import Fraction

import av
import numpy as np

from detrt.core.errors import DetrtError
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Source

# BGR, in blocks of 32 pixels. No turn or mirror of it looks the same.
BLOCKS = np.array([[(40, 40, 200), (50, 180, 60), (190, 70, 50)], [(30, 30, 30), (128, 128, 128), (60, 170, 200)]])
CHART = BLOCKS.repeat(32, 0).repeat(32, 1).astype(np.uint8)
RED_AND_BLUE = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 9: (0.2627, 0.0593)}  # by H.273's number for the matrix


def ycbcr(bgr, matrix=5, full_range=False, bits=8):
    """A 4:2:0 frame from signals of 0 to 1, by the standards' formulas."""
    red_share, blue_share = RED_AND_BLUE[matrix]
    luma = bgr @ (blue_share, 1 - red_share - blue_share, red_share)
    blue = (bgr[..., 0] - luma)[::2, ::2] / (2 - 2 * blue_share)
    red = (bgr[..., 2] - luma)[::2, ::2] / (2 - 2 * red_share)
    black, luma_span, chroma_span = (0, 255, 255) if full_range else (16, 219, 224)
    frame = av.VideoFrame(*luma.shape[::-1], "yuv420p" if bits == 8 else "yuv420p10le")
    levels = black + luma_span * luma, 128 + chroma_span * blue, 128 + chroma_span * red
    for plane, values in zip(frame.planes, levels, strict=True):
        rows = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16).reshape(plane.height, -1)
        rows[:, : plane.width] = np.round(values * 2 ** (bits - 8))
    return frame


def moving(count, picture=CHART):
    return [ycbcr(np.roll(picture, 2 * index, 1) / 255) for index in range(count)]


def add_stream(container, frame, codec="libx264", options=(), **settings):
    stream = container.add_stream(codec, 10, {"crf": "10", "bf": "2"} | dict(options) if codec == "libx264" else {})
    settings = {"width": frame.width, "height": frame.height, "pix_fmt": frame.format.name} | settings
    for name, value in settings.items():
        setattr(stream.codec_context, name, value)
    return stream


def encode(container, stream, frames, tenths=None):
    for index, frame in enumerate(frames):
        frame.pts = tenths[index] if tenths else index
        frame.time_base = Fraction(1, 10)
        container.mux(stream.encode(frame))
    container.mux(stream.encode())


def write(path, frames, tenths=None, container_format=None, **settings):
    with av.open(str(path), "w", container_format) as container:
        encode(container, add_stream(container, frames[0], **settings), frames, tenths)
    return path


def read(path, **settings):
    return list(Source.parse(str(path), SourceSettings(**settings)).frames())


def read_until_error(path):
    frames = []
    try:
        frames.extend(Source.parse(str(path)).frames())
    except DetrtError as error:
        return frames, error
    return frames, None


def assert_looks_like(image, expected, levels=5):
    assert image.shape == expected.shape
    np.testing.assert_allclose(image[16::32, 16::32], expected[16::32, 16::32], atol=levels)
