"""Live sources: frame age, growth over a long run, and the overlay beside supervision's.

python -m benchmarks.live VIDEO [--only overlay,age,soak,steady]

VIDEO gives the picture. The cameras are the tests' servers on loopback, and the detector is a timed double.
"""

import argparse
import itertools
import logging
import os
import statistics
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np

from detrt import Detector
from detrt.api.arguments import RunArguments
from detrt.api.run import run
from detrt.core.detections import Image
from detrt.outputs import overlay
from detrt.video import feeds
from detrt.video.sources import Source
from tests.doubles.timed_backend import TimedBackend, scattered
from tests.support.cameras import Camera, capture_processes, dead_port
from tests.support.cameras.serve import seconds_since_exposure


def using(backend: TimedBackend) -> AbstractContextManager[Any]:
    return mock.patch("detrt.api.models.backends.open_backend", return_value=backend)


def spread(seconds: Sequence[float]) -> str:
    median, p95, worst = 1000 * np.percentile(seconds, (50, 95, 100))
    return f"median {median:6.2f}, 95% {p95:6.2f}, worst {worst:6.2f} ms"


def frame_age(picture: Image, kind: str, size: tuple[int, int], count: int) -> None:
    """The server writes the time into each frame before it encodes it, and the detector reads it back."""
    ages: list[float] = []
    # A little over 0.2 s, so that the detector meets the camera in every phase.
    backend = TimedBackend(0.203, watch=lambda frames: ages.append(seconds_since_exposure(frames[0])))
    with Camera(kind, cv2.resize(picture, size)) as camera, using(backend), Detector("a.onnx", backend="cpu") as detect:
        with closing(detect.stream(camera.url, hardware=False)) as stream:
            reported = [frame.age - 0.203 for frame, _ in itertools.islice(stream, 5 + count)][5:]
        print(
            f"  {kind:5} {size[0]}x{size[1]:<4} since exposure: {spread(ages[5:])}; since arrival: {spread(reported)}"
        )


def _resident(pid: object) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _held() -> dict[str, float]:
    captures = capture_processes()
    return {
        "MB": _resident("self"),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "capture processes": len(captures),
        "capture MB": sum(map(_resident, captures)),
    }


def soak(picture: Image, frames: int, reconnections: int) -> None:
    """`detrt run` with an MP4, JSON Lines and a viewer of the page, from a camera that keeps hanging up."""
    counts = {"frames": 0, "connections": 0, "recent": 0}  # recent frames are those of this connection
    samples = []
    done = threading.Event()
    each = frames // reconnections if reconnections else 2 * frames

    class Connections(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if "onnected to" in record.getMessage():
                counts.update(connections=counts["connections"] + 1, recent=0)

    def watch(_: object) -> None:
        counts.update(frames=counts["frames"] + 1, recent=counts["recent"] + 1)
        midway = counts["recent"] % min(each, 1000) == min(each, 1000) // 2  # so a capture process is running
        if midway and counts["frames"] > 1000:
            samples.append((dict(counts), _held()))
            first, last = samples[0][0], samples[-1][0]
            if (
                last["frames"] - first["frames"] >= frames
                and last["connections"] - first["connections"] >= reconnections
            ):
                raise KeyboardInterrupt

    def view() -> None:
        while not done.wait(0.2):
            for path in "state", "metrics":
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as response:
                    response.read()

    with dead_port() as holder:
        port = holder.getsockname()[1]
    log = logging.getLogger("detrt")
    log.handlers = [Connections()]
    log.setLevel(logging.INFO)
    threading.Thread(target=view, daemon=True).start()
    with (
        Camera("mjpeg", cv2.resize(picture, (320, 180)), fps=500) as camera,
        tempfile.TemporaryDirectory() as folder,
        using(TimedBackend(watch=watch)),
        mock.patch.object(feeds, "LONGEST_PAUSE", 0.05),
        suppress(KeyboardInterrupt),
    ):
        outputs = [f"{folder}/out.mp4", f"{folder}/out.jsonl"]
        url = f"{camera.url}?frames={each * 11 // 10}"
        segment = 60 if reconnections else None
        run(RunArguments("a.onnx", [url], outputs=outputs, web_address=str(port), segment=segment, backend="cpu"))
    done.set()
    (began, _), (ended, _) = samples[0], samples[-1]
    print(
        f"  {ended['frames'] - began['frames']:,} frames, {ended['connections'] - began['connections']} reconnections"
    )
    for name in samples[0][1]:  # a median of three, since a viewer's request comes and goes
        before, after = (statistics.median(held[name] for _, held in part) for part in (samples[:3], samples[-3:]))
        print(f"    {name:18} {before:6.1f} to {after:6.1f}, at most {max(held[name] for _, held in samples):.1f}")


def drawing(picture: Image, count: int = 500) -> None:
    """Each turn has new boxes and confidences, on a frame that was just written, as a captured one is."""
    import supervision

    frame = cv2.resize(picture, (1920, 1080))
    rng = np.random.default_rng(0)
    boxes = supervision.BoxAnnotator()
    labels = supervision.LabelAnnotator()
    thick = supervision.BoxAnnotator(thickness=4)
    large = supervision.LabelAnnotator(text_scale=0.8, text_padding=8)
    contenders: dict[str, Callable[[Image], object]] = {
        "detrt": lambda image: overlay.draw(image, found),
        f"supervision {supervision.__version__}, defaults": lambda image: labels.annotate(
            boxes.annotate(image, theirs), theirs, texts
        ),
        "supervision, at detrt's sizes": lambda image: large.annotate(thick.annotate(image, theirs), theirs, texts),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(count):
        found = scattered((1920, 1080), 20, rng)
        theirs = found.to_supervision()
        texts = [f"{label} {confidence:.0%}" for label, confidence in zip(found.labels, found.confidence, strict=True)]
        for name in rng.permutation(list(contenders)):
            image = frame.copy()
            began = time.perf_counter()
            contenders[name](image)
            times[name].append(time.perf_counter() - began)
    for name, seconds in times.items():
        print(f"  {name:32} {spread(seconds)}  {statistics.median(seconds) / statistics.median(times['detrt']):.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--only", default="overlay,age,soak,steady")
    parser.add_argument("--frames", type=int, default=100_000, help="of the soak")
    args = parser.parse_args()
    picture = next(Source.parse(args.video).frames()).image
    if "overlay" in args.only:
        print("20 labelled boxes on 1080p")
        drawing(picture)
    if "age" in args.only:
        print("Age of the frame handed to a 5 FPS detector by a 30 FPS camera; two periods are 66.7 ms")
        for kind, size in itertools.product(("mjpeg", "rtsp"), ((1280, 720), (1920, 1080))):
            frame_age(picture, kind, size, 100)
    if "soak" in args.only:
        print("Growth after the first 1,500 frames")
        soak(picture, args.frames, args.frames // 1000)
    if "steady" in args.only:
        print("Growth on one connection and one recording")
        soak(picture, args.frames, 0)


if __name__ == "__main__":
    main()
