"""Keeps a back end busy with any number of batches, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from detrt.core.detections import Detections, Image
from detrt.runtime.backend import Pending


def overlapped(
    submit: Callable[[Sequence[Image]], Pending], batches: Iterable[Sequence[Image]]
) -> Iterator[Detections]:
    """Each frame's detections, in order. A batch is started before the previous one is waited for."""
    previous: Pending | None = None
    for batch in batches:
        current = submit(batch)
        if previous:
            yield from previous()
        previous = current
    if previous:
        yield from previous()
