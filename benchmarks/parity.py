"""Exported models against torchvision and transformers, on a folder of images.

python -m benchmarks.parity IMAGES [--weights person.pth] [--engine fp32]
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from detrt import build_engine, export_onnx
from detrt.api.models.backends import open_backend
from detrt.core.canvas import ResizeRule, Size
from detrt.core.detections import Image, size_of
from detrt.core.matching import ENGINE, RAW_FRAME, SAME_PIXELS, compare
from detrt.cuda.machine import open_driver
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import resize
from detrt.video.sources import list_images, read_image
from tests.support import peers as common
from tests.support.references import Reference, torchvision_reference, transformers_reference


def report(
    name: str, weights: Path | None, rule: ResizeRule, reference: Reference, frames: list[Image], engine: str | None
) -> None:
    """Each frame runs on the canvas fitted to it, so there is one export per canvas."""
    by_canvas = defaultdict(list)
    for frame in frames:
        by_canvas[rule.canvas_for(size_of(frame))].append(frame)
    same, raw, control = [], [], []
    for canvas, group in by_canvas.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            export_onnx(name, path, weights=weights, size=canvas)
            if engine:
                build_engine(path, path := path.with_suffix(".engine"), precision=engine)
            with closing(open_backend(path, "tensorrt" if engine else "cpu")) as backend:
                for frame, found in zip(group, detect_each(backend, group), strict=True):
                    own, size = size_of(frame), rule.scaled(size_of(frame))
                    expected = reference(scale(frame, size, rule.antialias, bool(engine)), canvas)
                    same.append((expected, found.rescaled(own, size)))
                    raw.append((reference(frame, None), found))
                    control.append((raw[-1][0], expected.rescaled(size, own)))
    print(f"{name}: {len(frames)} images on {len(by_canvas)} canvases")
    print("  same pixels:", compare(same, ENGINE["fp16"] if engine == "fp16" else SAME_PIXELS, 100))
    print("  raw frame:  ", compare(raw, RAW_FRAME, 100))
    print("  control, the reference on our pixels against itself on the raw frame:", compare(control, RAW_FRAME, 100))


def scale(frame: Image, size: Size, antialias: bool, on_gpu: bool) -> Image:
    """The pixels that the back end gives the model."""
    if not on_gpu:
        return resize(frame, size, antialias)
    from detrt.cuda import on_arrays

    return on_arrays.resize(open_driver(), frame, size, size, antialias)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--weights", type=Path, help=f"a state dict for {common.FASTER_RCNN}; without it, DETR")
    parser.add_argument("--count", type=int, default=50, help="how many images, from the first by name")
    parser.add_argument("--engine", choices=list(ENGINE), help="run TensorRT engines of this precision")
    args = parser.parse_args()
    logging.getLogger("detrt").setLevel(logging.ERROR)
    frames = [read_image(path) for path in list_images([args.images])[: args.count]]
    if args.weights:
        reference = torchvision_reference(common.torchvision_model(args.weights))
        report(common.FASTER_RCNN, args.weights, ResizeRule("torchvision"), reference, frames, args.engine)
    else:
        reference = transformers_reference(*common.transformers_model())
        report(common.DETR, None, ResizeRule("detr"), reference, frames, args.engine)


if __name__ == "__main__":
    main()
