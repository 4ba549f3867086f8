"""What passes between detrt and a capture process."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from detrt.core.detections import Image
from detrt.video.capture.settings import SourceSettings

DEFAULT_RATE = 30.0
REQUEST = struct.Struct("=B?")  # asks for a frame: the number of the buffer to fill, and whether to make it anew
# The answer: width, height, index, captured, rate, and whether the pixels are in the buffer. If not, they follow.
# A new buffer's descriptor comes with it.
HEADER = struct.Struct("=IIQdd?")
NOTICE_MARK = "detrt-notice "  # starts a line for the log, printed before the first frame
ERROR_MARK = "detrt-error "  # starts the line on which the process says why it ends


@dataclass(frozen=True)
class Job:
    reader: Literal["ffmpeg", "nvdec", "gstreamer", "v4l2"]
    address: str = field(repr=False)  # may hold a password
    settings: SourceSettings
    name: str = ""  # the source's, for the log


class Shot(NamedTuple):
    captured: float  # on the monotonic clock, which processes share
    rate: float  # nominal; 0 if unknown
    pixels: Callable[[], Image] | None  # BGR or BGRx, converted on demand; None if it came too late to decode
