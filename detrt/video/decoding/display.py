"""Turns FFmpeg's decoded frames into what a player shows, for files and streams alike."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from detrt.core.detections import Image, require_size, size_of
from detrt.video.decoding import hdr

# FFmpeg's numbers.
_BT709 = 1
_UNSPECIFIED = 2
_BT601 = 5
_LIMITED_RANGE = 1
_FULL_RANGE = 2

_MAX_PIXEL_ASPECT = 8  # a greater one is taken for a mistake
_PLANAR = {"nv12": "yuv420p", "nv21": "yuv420p"}


class Orientation(NamedTuple):
    """One of the eight ways to turn and mirror a picture, as steps in this order."""

    transposed: bool = False
    mirrored: bool = False  # left to right
    inverted: bool = False  # top to bottom

    @classmethod
    def of_matrix(cls, matrix: bytes) -> "Orientation":
        """The nearest to a display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
        a, b, _, c, d = struct.unpack_from("=5i", matrix)
        if abs(b) > abs(a):
            return cls(transposed=True, mirrored=c < 0, inverted=b < 0)
        return cls(transposed=False, mirrored=a < 0, inverted=d < 0)

    def apply(self, image: Image) -> Image:
        if self.transposed:
            image = cv2.transpose(image)
        if self.mirrored and self.inverted:
            return cv2.flip(image, -1)
        if self.mirrored:
            return cv2.flip(image, 1)
        if self.inverted:
            return cv2.flip(image, 0)
        return image


@dataclass(frozen=True)
class _DisplayProperties:
    """How frames are meant to be shown."""

    matrix: int
    full_range: bool
    transfer: int
    primaries: int
    pixel_aspect: float  # width over height
    orientation: Orientation


class _Converter:
    """To BGR. It keeps its reformatters, which saves setting each conversion up again."""

    def __init__(self) -> None:
        from av.video.reformatter import VideoReformatter

        self._to_planar = VideoReformatter()
        self._to_bgr = VideoReformatter()

    def convert(self, frame: Any, properties: _DisplayProperties) -> Image:
        full_range = properties.full_range or frame.format.name.startswith(("yuvj", "gray"))
        colours = {
            "src_colorspace": properties.matrix,
            "src_color_range": _FULL_RANGE if full_range else _LIMITED_RANGE,
            # RGB has no range, but PyAV 14 heeds the source's matrix and range only if the two ranges differ.
            "dst_color_range": _LIMITED_RANGE if full_range else _FULL_RANGE,
        }
        if hdr.needs_mapping(properties.transfer, properties.primaries):
            plane = self._to_bgr.reformat(frame, format="bgr48le", **colours).planes[0]
            signal = np.ndarray((frame.height, frame.width, 3), "<u2", plane, strides=(plane.line_size, 6, 2))
            return hdr.to_screen(signal, properties.transfer, properties.primaries)
        if planar := _PLANAR.get(frame.format.name):  # FFmpeg's vectorised conversion takes only planes
            frame = self._to_planar.reformat(frame, format=planar)
        image: Image = self._to_bgr.reformat(frame, format="bgr24", **colours).to_ndarray()
        return image


class Display:
    """Shows the frames of one stream. `follow` is given each as it is decoded, and `show` those that are wanted."""

    def __init__(self, stream: Any) -> None:
        self._codec = stream.codec_context
        self._converter = _Converter()
        # A container's pixel aspect overrules the bitstream's, which may change on the way.
        overruled = stream.sample_aspect_ratio != self._codec.sample_aspect_ratio
        self._fixed_aspect = stream.sample_aspect_ratio if overruled else None
        cropping = getattr(self._codec, "coded_side_data", {}).get("frame_cropping")  # older PyAV cannot tell
        self._crop = struct.unpack_from("<4I", cropping) if cropping else (0, 0, 0, 0)
        self._properties: _DisplayProperties | None = None

    def follow(self, frame: Any) -> _DisplayProperties:
        """How to show `frame`. That changes only at a key frame; in between, the decoder may have read ahead."""
        if self._properties is None or frame.key_frame:
            aspect = float(self._fixed_aspect or self._codec.sample_aspect_ratio or 1)
            self._properties = _DisplayProperties(
                matrix=self._matrix_of(frame),
                full_range=(frame.color_range or self._codec.color_range) == _FULL_RANGE,
                transfer=getattr(frame, "color_trc", self._codec.color_trc),
                primaries=getattr(frame, "color_primaries", self._codec.color_primaries),
                pixel_aspect=aspect if 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT else 1,
                orientation=_orientation_of(frame),
            )
        return self._properties

    def _matrix_of(self, frame: Any) -> int:
        """A hardware decoder's frame may not say. If the stream does not either, players go by its size."""
        for stated in frame.colorspace, self._codec.colorspace:
            if stated != _UNSPECIFIED:
                return int(stated)
        high_definition = frame.width >= 1280 or frame.height > 576
        return _BT709 if high_definition else _BT601

    def show(self, frame: Any, properties: _DisplayProperties) -> Image:
        """BGR, perhaps with padded rows."""
        image = self._converter.convert(frame, properties)
        top, bottom, left, right = self._crop
        if top + bottom < frame.height and left + right < frame.width:
            image = image[top : frame.height - bottom, left : frame.width - right]
        return properties.orientation.apply(_with_square_pixels(image, properties.pixel_aspect))


def _orientation_of(frame: Any) -> Orientation:
    from av.sidedata.sidedata import SideDataContainer

    # frame.side_data would tie the frame into a cycle, and keep its pixels until the next garbage collection.
    with suppress(ValueError):  # a kind of side data that PyAV has no name for
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")
        return Orientation() if matrix is None else Orientation.of_matrix(bytes(matrix))
    turns = round(frame.rotation / 90) % 4  # anticlockwise
    return Orientation(transposed=turns in (1, 3), mirrored=turns in (2, 3), inverted=turns in (1, 2))


def _with_square_pixels(image: Image, pixel_aspect: float) -> Image:
    """One side is stretched, so that no detail is lost."""
    width, height = size_of(image)
    size = round(width * max(pixel_aspect, 1)), round(height / min(pixel_aspect, 1))
    require_size(size, "The picture")
    return image if size == (width, height) else cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
