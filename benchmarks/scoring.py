"""The time and peak memory of `detrt eval` on a large, generated data set.

    python -m benchmarks.scoring [--images 50000] [--classes 80] [--against]

The image files, the COCO file and all of eval's own work are real. A stand-in takes the model's place, so that the run
is short: it gives 100 detections an image, as DETR does, of which 7 lie near the image's 7 boxes.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

from detrt import evaluate
from detrt.core.detections import Detections, Image
from detrt.runtime.backend import Pending
from tests.doubles.timed_backend import TimedBackend, scattered

SIZE = 320, 240
BOXES = 7
DETECTIONS = 100
CLASSES_IN_AN_IMAGE = 12


def objects_in(image: int, labels: Sequence[str]) -> Detections:
    """The first BOXES of them are the image's labels."""
    random = np.random.default_rng(image)
    classes = random.choice(random.integers(len(labels), size=CLASSES_IN_AN_IMAGE, dtype=np.int32), DETECTIONS)
    return replace(scattered(SIZE, DETECTIONS, random), class_id=classes, class_names=labels)


class StandIn(TimedBackend):
    """Expects the images in their order."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        super().__init__()
        self.manifest = replace(self.manifest, labels=labels)
        self._seen = 0

    def submit(self, frames: Sequence[Image]) -> Pending:
        exact = objects_in(self._seen, self.manifest.labels)
        self._seen += 1
        noise = self._rng.normal(0, 1.5, exact.xyxy.shape).astype(np.float32)
        found = replace(exact, xyxy=exact.xyxy + noise)
        return lambda: [found]


def write_data(folder: Path, count: int, labels: Sequence[str]) -> Path:
    picture = cv2.imencode(".jpg", np.zeros((SIZE[1], SIZE[0], 3), np.uint8))[1]
    images = []
    boxes = []
    for image in range(count):
        (folder / f"{image}.jpg").write_bytes(picture)
        images.append({"id": image, "file_name": f"{image}.jpg", "width": SIZE[0], "height": SIZE[1]})
        objects = objects_in(image, labels)[:BOXES]
        for (x1, y1, x2, y2), category in zip(objects.xyxy.tolist(), objects.class_id.tolist(), strict=True):
            boxes.append({"image_id": image, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": number, "name": name} for number, name in enumerate(labels)]
    path = folder / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--against", action="store_true", help="also score a second model, and the difference")
    args = parser.parse_args()
    labels = tuple(f"kind {number}" for number in range(args.classes))
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("detrt.api.models.backends.open_backend", lambda *_: StandIn(labels)),
    ):
        data = write_data(Path(folder), args.images, labels)
        model = Path(folder, "stand-in.onnx")
        model.touch()
        began = time.perf_counter()
        result = evaluate(model, data, against=model if args.against else None, backend="cpu")
        seconds = time.perf_counter() - began
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{args.images} images, {args.classes} classes: {result['ap']:.4f} AP")
    print(f"{seconds:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    main()
