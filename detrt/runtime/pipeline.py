"""Takes frames from the feeds through a detector."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from detrt.core.background import in_background
from detrt.core.detections import Detections, Image
from detrt.outputs import overlay
from detrt.video.feeds import Feeds
from detrt.video.sources import Frame
from detrt.video.status import Status

Pending = Callable[[], list[tuple[Detections, Detections]]]  # each frame's `found` and `candidates`


@dataclass(frozen=True, eq=False)
class Result:
    frame: Frame
    found: Detections
    candidates: Detections  # whatever their confidence
    status: Status
    fps: float
    latency: float

    def picture(self, timed: bool = False) -> Image:
        """A copy of the frame with the overlay. That of a live source, or if `timed`, shows FPS and latency."""
        image = overlay.draw(self.frame.image.copy(), self.found)
        if timed or self.status.live:
            overlay.caption(image, f"{self.fps:.1f} FPS, latency {1000 * self.latency:.0f} ms")
        return image


def results_of(
    feeds: Feeds, batch: int, submit: Callable[[Sequence[Image]], Pending]
) -> Generator[list[Result], None, None]:
    """Runs `feeds`. Gives one list for each batch, and an empty one now and then while nothing comes.

    Files are submitted ahead, which keeps a GPU busy. Live frames would only grow old in its queue, so each
    is taken when its result is asked for.
    """

    def submitted() -> Generator[tuple[list[tuple[Frame, Status]], Pending], None, None]:
        while (taken := feeds.take(batch)) is not None:
            yield taken, submit([frame.image for frame, _ in taken]) if taken else list

    with feeds, closing(submitted() if feeds.live else in_background(submitted())) as batches:
        for taken, pending in batches:
            results = []
            for (frame, status), (found, candidates) in zip(taken, pending(), strict=True):
                status.finish(frame)
                results.append(Result(frame, found, candidates, status, status.fps, status.latency))
            yield results
