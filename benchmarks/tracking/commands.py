"""The whole commands that are timed, each in its own process: a video in, and tracks out as JSON Lines.

python -m benchmarks.tracking.commands ours VIDEO CACHE DETECTOR_MS OUTPUT [OPTION OF detrt run]...
python -m benchmarks.tracking.commands peer VIDEO CACHE DETECTOR_MS OUTPUT STRIDE held|extrapolated

With a DETECTOR_MS of 0 the peer runs the real model. Ours is then the plain `detrt` command.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np

from benchmarks.tracking.clips import LABELS, Clip
from detrt.core.background import in_background
from detrt.core.canvas import ResizeRule, Size
from detrt.core.detections import Detections, Image, size_of

MEAN = 0.485, 0.456, 0.406
STD = 0.229, 0.224, 0.225


def stock_model(clip: Clip) -> Path:
    return clip.cache / "stock-{}x{}.onnx".format(*stock_size(clip.first.image))


def stock_size(image: Image) -> Size:
    return ResizeRule("detr", 800, 1333).scaled(size_of(image))


def ours(clip: Clip, seconds: float, output: str, options: Sequence[str]) -> None:
    from detrt.cli.main import main

    sys.argv = ["detrt", "run", "none.onnx", str(clip.video), "--backend", "cpu", "-o", output, *options]
    with mock.patch("detrt.api.models.backends.open_backend", return_value=clip.replay(seconds)):
        main()


def _on_openvino(clip: Clip) -> Callable[[int, Image], Detections]:
    from tests.support.openvino import on_openvino

    infer = on_openvino(str(stock_model(clip)))
    mean = np.float32(MEAN)[:, None, None]
    gain = 1 / np.float32(STD)[:, None, None]

    def detect(index: int, image: Image) -> Detections:
        pixels = cv2.dnn.blobFromImage(image, 1 / 255, stock_size(image), swapRB=True)
        logits, boxes = (output[0] for output in infer([(pixels - mean) * gain]))
        odds = np.exp(logits - logits.max(1, keepdims=True))
        scores = (odds / odds.sum(1, keepdims=True))[:, :-1]
        xyxy = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]) * (size_of(image) * 2)
        return Detections(np.float32(xyxy), scores.max(1), scores.argmax(1), LABELS)

    return detect


def _strided_images(capture: Any, stride: int) -> Iterator[Image | None]:
    """The frames between strides are decoded, as they must be, but not converted."""
    for index in itertools.count():
        if not capture.grab():
            return
        yield None if index % stride else capture.retrieve()[1]


def peer(clip: Clip, seconds: float, output: str, stride: int, extrapolate: bool) -> None:
    """Decoding, detection and tracking each have a thread."""
    from benchmarks.tracking.peers import with_stride

    def double(index: int, image: Image) -> Detections:
        time.sleep(seconds)
        return clip.detections[index]

    detect = double if seconds else _on_openvino(clip)
    capture = cv2.VideoCapture(str(clip.video))
    rate = capture.get(cv2.CAP_PROP_FPS)
    images = in_background(_strided_images(capture, stride), depth=8)
    found = in_background(None if image is None else detect(index, image) for index, image in enumerate(images))
    with Path(output).open("w") as file:
        for index, tracked in enumerate(with_stride(found, rate, stride, extrapolate)):
            print(json.dumps({"frame": index, "detections": tracked.to_records()}), file=file)


if __name__ == "__main__":
    who, video, cache, milliseconds, output, *rest = sys.argv[1:]
    arguments = Clip(Path(video), Path(cache)), float(milliseconds) / 1000, output
    if who == "ours":
        ours(*arguments, rest)
    else:
        peer(*arguments, int(rest[0]), rest[1] == "extrapolated")
