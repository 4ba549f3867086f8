"""One picture, with where and when it is from."""

from dataclasses import dataclass, field
from datetime import datetime
from time import monotonic

from detrt.core.detections import Image

DEFAULT_RATE = 30.0  # frames per second, for a source that states none


@dataclass(frozen=True, eq=False)
class Frame:
    """A picture from a source, as `Detector.stream` gives it. `image` is uint8 [height, width, 3] in BGR order.

    Example:
        for frame, found in detect.stream("yard.mp4"):
            print(frame.index, frame.time, frame.image.shape, len(found))
    """

    image: Image = field(repr=False)
    source: str
    index: int
    time: float  # seconds from the source's first frame
    rate: float = DEFAULT_RATE  # the source's nominal frames per second
    utc: datetime | None = None  # when a live source's frame reached this machine
    captured: float = field(default_factory=monotonic, repr=False)  # the same on the monotonic clock
    dropped: int = 0  # frames of this source passed over since the last one that was used
    connection: int = 0  # how often its live source had reconnected before it
    detected: bool = True  # whether the detector saw it; with `every`, the others' boxes are carried

    @property
    def age(self) -> float:
        """Seconds since it was captured, or read from its file."""
        return monotonic() - self.captured
