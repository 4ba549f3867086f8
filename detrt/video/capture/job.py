"""What passes between detrt and a capture process."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from detrt.core.detections import Image
from detrt.video.capture.settings import SourceSettings

SECONDS_TO_EXIT = 1.0  # in which the process may release its camera
REQUEST = struct.Struct("=B?")  # asks for a frame: the number of the buffer to fill, and whether to make it anew
HEADER = struct.Struct("=IIQdd?")  # the answer, a FrameHeader. A new buffer's descriptor comes with it
NOTICE_MARK = "detrt-notice "  # starts a line for the log, printed before the first frame
ERROR_MARK = "detrt-error "  # starts the line on which the process says why it ends


@dataclass(frozen=True)
class CaptureJob:
    """What the process is to read, and with what."""

    reader: Literal["ffmpeg", "nvdec", "gstreamer", "v4l2"]
    address: str = field(repr=False)  # may hold a password
    settings: SourceSettings
    name: str = ""  # the source's, for the log


class FrameHeader(NamedTuple):
    width: int
    height: int
    number: int  # within its connection
    captured: float
    rate: float
    shared: bool  # whether the pixels are in the buffer. If not, they follow on the socket


class RawFrame(NamedTuple):
    """A frame inside the capture process, before its conversion."""

    captured: float  # on the monotonic clock, which processes share
    rate: float  # nominal; 0 if unknown
    pixels: Callable[[], Image] | None  # BGR or BGRx, converted on demand; None if it came too late to decode
