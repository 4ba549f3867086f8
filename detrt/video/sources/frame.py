"""One picture, with where and when it is from."""

from dataclasses import dataclass, field
from datetime import datetime
from time import monotonic

from detrt.core.detections import Image
from detrt.video.capture.job import DEFAULT_RATE


@dataclass(frozen=True, eq=False)
class Frame:
    image: Image = field(repr=False)
    source: str
    index: int
    time: float  # seconds from the source's first frame
    rate: float = DEFAULT_RATE  # the source's nominal frames per second
    utc: datetime | None = None  # when a live source's frame reached this machine
    captured: float = field(default_factory=monotonic, repr=False)  # the same on the monotonic clock
    dropped: int = 0  # frames of this source passed over since the last one that was used

    @property
    def age(self) -> float:
        """Seconds since it was captured, or read from its file."""
        return monotonic() - self.captured
