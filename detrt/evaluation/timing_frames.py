"""The frames that `bench` times models on. They are of one size, as a camera's are."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import cv2

from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.files import SAMPLE_PHOTO
from detrt.datasets.sampling import frames_that_decode, readable
from detrt.video.sources import Source, list_images, read_image

log = logging.getLogger(__name__)

FRAMES = 24
_STEP_IN_A_FILE = 5  # frames
_SAMPLE_SIZE = (1920, 1080)


def frames_for_timing(source: str | Path | None, labelled: Sequence[Path]) -> list[Image]:
    """From `source`, or else the `labelled` images, or else the bundled photo."""
    if source and not Path(source).is_dir():
        return _first_frames(Source.parse(str(source)))
    paths = list_images([Path(source)]) if source else labelled
    if not paths:
        log.info("Timing on the bundled photo at 1080p. For frames of your own, add --source.")
        return [cv2.resize(read_image(SAMPLE_PHOTO), _SAMPLE_SIZE)]
    frames = [image for _, image in itertools.islice(readable(paths), FRAMES)]
    if not frames:
        raise DetrtError(f"None of the images in {source} can be read.")
    commonest, _ = Counter(map(size_of, frames)).most_common(1)[0]
    return [frame if size_of(frame) == commonest else cv2.resize(frame, commonest) for frame in frames]


def _first_frames(source: Source) -> list[Image]:
    step = 1 if source.live else _STEP_IN_A_FILE
    with closing(frames_that_decode(source)) as stream:
        return [frame.image for frame in itertools.islice(stream, 0, step * FRAMES, step)]
