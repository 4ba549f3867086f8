"""Panoptic DETR against transformers: the same segments, and the time for them.

python -m benchmarks.panoptic IMAGES [--model facebook/detr-resnet-50-panoptic] [--short-side 800] [--keep model.onnx]

Without --model, it takes the trained detector with a seeded mask head.
"""

import argparse
import tempfile
import time
from pathlib import Path

import transformers

from detrt import Detector, export_onnx
from detrt.core.canvas import ResizeRule
from detrt.core.detections import size_of
from detrt.runtime.cpu.backend import resize
from detrt.video.sources import list_images, read_image
from tests.support import panoptic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--short-side", type=int, default=800)
    parser.add_argument("--frames", type=int, default=12)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    model = transformers.DetrForSegmentation.from_pretrained(options.model) if options.model else panoptic.seeded()
    rule = ResizeRule("detr").with_short_side(options.short_side)
    canvas, images = rule.canvas_for((4, 3)), map(read_image, list_images([options.images]))
    frames = [frame for frame in images if 1 <= frame.shape[1] / frame.shape[0] <= 4 / 3][: options.frames]

    with tempfile.TemporaryDirectory() as folder:
        path = options.keep or Path(folder, "model.onnx")
        settings = export_onnx(model, path, size=canvas, short_side=rule.short_side).panoptic
        detect = Detector(path, conf=0, backend="cpu")
    ours = theirs = cells = differing = crowded = 0
    seconds = {"detrt": 0.0, "transformers": 0.0}
    for frame in (resize(frame, rule.scaled(size_of(frame)), True) for frame in frames):
        began = time.process_time()
        found, between = detect(frame), time.process_time()
        expected = panoptic.transformers_segments(model, frame, canvas, settings.stuff, settings.threshold)
        seconds["detrt"] += between - began
        seconds["transformers"] += time.process_time() - between
        if found.segments.left_out:
            crowded += 1
        else:
            ours, theirs = ours + len(set(found.segments.id) - {0}), theirs + len(expected[1])
            cells, differing = cells + expected[0].size, differing + panoptic.differing_cells(expected, found)
    print(f"{len(frames)} frames on a {canvas[0]}x{canvas[1]} canvas; {crowded} left out for having too many queries")
    print(f"segments: {ours}, and {theirs} from transformers; {differing} of {cells} cells differ")
    print("CPU time per frame:", ", ".join(f"{name} {1000 * it / len(frames):.0f} ms" for name, it in seconds.items()))


if __name__ == "__main__":
    main()
