"""`detrt run` on a 1080p video around a 2 ms engine, against its own stages alone and against a plain loop.

python -m benchmarks.pipeline VIDEO [--engine 2]

The engine is a double that, like a GPU, takes a copy of the frame and then needs no CPU. Each contender draws
20 labelled boxes on every frame, and none encodes.
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import av
import cv2
import numpy as np

from benchmarks.live import using
from detrt.api.arguments import RunArguments
from detrt.api.run import run
from detrt.core.detections import Detections, Image
from detrt.evaluation.latency import take_turns
from detrt.outputs import overlay
from detrt.outputs.base import Output
from detrt.runtime.pipeline import Result
from detrt.video.sources import Source
from tests.doubles.timed_backend import TimedBackend, scattered

SIZE = 1920, 1080
FRAMES = 600
FOUND = scattered(SIZE, 20, np.random.default_rng(0))


class Engine(TimedBackend):
    seconds = 0.002

    def __init__(self) -> None:
        super().__init__()
        self._pinned = np.empty((*SIZE[::-1], 3), np.uint8)
        self._free = 0.0  # when the last batch will be done

    def submit(self, frames: Sequence[Image]) -> Callable[[], list[Detections]]:
        self._pinned[...] = frames[0]
        self._free = done = max(self._free, time.perf_counter()) + Engine.seconds
        return lambda: time.sleep(max(done - time.perf_counter(), 0)) or [FOUND]


class Drawing(Output):
    def write(self, result: Result) -> None:
        overlay.annotated(result)


def ours(video: str) -> None:
    with (
        using(Engine()),
        mock.patch("detrt.api.run.plan_outputs", lambda _, sources, *rest: [Drawing("", sources)]),
    ):
        run(RunArguments("a.onnx", [video], outputs=["a.mp4"], backend="cpu"))


def plain(video: str) -> None:
    capture = cv2.VideoCapture(video)
    mean = np.float32([0.485, 0.456, 0.406])
    gain = 1 / np.float32([0.229, 0.224, 0.225])
    while (frame := capture.read()[1]) is not None:
        pixels = cv2.dnn.blobFromImage(frame, 1 / 255, (1333, 750), swapRB=True)
        pixels -= mean[:, None, None]
        pixels *= gain[:, None, None]
        time.sleep(Engine.seconds)
        for (x1, y1, x2, y2), label, score in zip(
            FOUND.xyxy.astype(int).tolist(), FOUND.labels, FOUND.confidence, strict=True
        ):
            cv2.rectangle(frame, (x1, y1), (x2, y2), (0, 255, 0), 3)
            cv2.putText(frame, f"{label} {score:.0%}", (x1, y1), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (0, 255, 0), 2)


def read_alone(video: str) -> None:
    for _ in Source.parse(video).frames():
        pass


def enlarged(video: str, path: Path) -> str:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.width, stream.codec_context.height = SIZE
        for frame in itertools.islice(Source.parse(video).frames(), FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.resize(frame.image, SIZE), format="bgr24")))
        container.mux(stream.encode())
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", help=f"of at least {FRAMES} frames")
    parser.add_argument("--engine", type=float, default=2, metavar="MS")
    args = parser.parse_args()
    Engine.seconds = args.engine / 1000
    logging.getLogger("detrt").setLevel(logging.ERROR)
    frame = np.zeros((*SIZE[::-1], 3), np.uint8)
    engine = Engine()
    contenders = {
        "detrt run": ours,
        "a plain loop": plain,
        "reading alone": read_alone,
        "the engine alone": lambda _: [engine.submit([frame]) for _ in range(FRAMES)][-1](),
        "drawing alone": lambda _: all(overlay.draw(frame.copy(), FOUND).size for _ in range(FRAMES)),
    }
    with tempfile.TemporaryDirectory() as folder:
        times = take_turns(contenders, [enlarged(args.video, Path(folder, "a.mp4"))] * 3, 1)
    for name, samples in times.items():
        print(f"{name:20} {1000 * FRAMES / statistics.median(samples):6.0f} frames/s")


if __name__ == "__main__":
    main()
