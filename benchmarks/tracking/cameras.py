"""Eight MJPEG cameras on loopback. One plays a clip, and the others show a frame of it with sensor noise."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from unittest import mock

import cv2
import numpy as np

from benchmarks.tracking.clips import LABELS, Clip
from detrt import Detector
from detrt.core.detections import Detections, Image, size_of
from tests.doubles.replay_backend import ReplayBackend
from tests.support.cameras import Camera

SIZE = 640, 360
RATE = 15
_SETTLING_SECONDS = 8


def _thumbnail(image: Image) -> np.ndarray:
    return cv2.resize(image[::4, ::4, 1], (32, 18), interpolation=cv2.INTER_AREA).astype(np.float32).ravel()


class _NearestReplay(ReplayBackend):
    """JPEG changes a frame's fingerprint, so this takes the detections of the most similar frame."""

    def __init__(self, images: Sequence[Image], found: Sequence[Detections], seconds: float) -> None:
        super().__init__(found, LABELS, seconds)
        self._thumbnails = np.array([_thumbnail(image) for image in images])

    def key(self, image: Image) -> int:
        return int(np.abs(self._thumbnails - _thumbnail(image)).sum(1).argmin())


def _watch(urls: Sequence[str], seconds: float, every: str | None) -> Callable[[str], str]:
    """Returns a description of each camera's share."""
    frames: Counter[str] = Counter()
    detections: Counter[str] = Counter()
    with Detector("none.onnx", backend="cpu") as detect, closing(detect.stream(urls, every=every)) as stream:
        start = time.monotonic() + _SETTLING_SECONDS
        for frame, _ in itertools.takewhile(lambda _: time.monotonic() < start + seconds, stream):
            if time.monotonic() >= start:
                frames[frame.source] += 1
                detections[frame.source] += frame.detected
    return lambda name: f"{detections[name] / seconds:5.2f} detections and {frames[name] / seconds:4.1f} frames"


def compare(clip: Clip, milliseconds: Sequence[float], seconds: float = 30) -> None:
    step = max(round(clip.first.rate / RATE), 1)
    images = [cv2.resize(frame.image, SIZE) for frame in itertools.islice(clip.frames(), 0, None, step)]
    found = [each.rescaled(size_of(clip.first.image), SIZE) for each in clip.detections[::step]]
    noise = np.random.default_rng(0).normal(0, 3, (7, *images[0].shape))
    with ExitStack() as stack:
        stills = [(images[10 * number] + noise).clip(0, 255).astype(np.uint8) for number in range(7)]
        films = [np.array(images), *stills]
        busy, *still = [stack.enter_context(Camera("mjpeg", film, RATE)).url for film in films]
        for each, every in itertools.product(milliseconds, (None, "auto")):
            backend = _NearestReplay(images, found, each / 1000)
            with mock.patch("detrt.api.models.backends.open_backend", return_value=backend):
                share = _watch([busy, *still], seconds, every)
            poorest = min(map(share, still))
            print(f"  {each:3.0f} ms, {every=!s:4}  a second: busy {share(busy)}; poorest still {poorest}")
