"""Every Faster R-CNN and DETR through the command line: parity, TensorRT-RTX, the plugin path, export time and memory.

python -m benchmarks.models IMAGES --weights person.pth [NAME...]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from benchmarks.process import timed
from detrt.core.detections import size_of
from detrt.core.matching import SAME_PIXELS, compare
from detrt.families import detr
from detrt.families.faster_rcnn.loaded import settle_ties
from detrt.families.names import TORCHVISION
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.video.sources import list_images, read_image
from tests.support import peers as common
from tests.support import zoo
from tests.support.references import Reference, torchvision_reference, transformers_reference

CLASSIC = ("vgg16", "vgg16_max_pooling", "mobilenet_v2")
DETRS = tuple(detr.FAMILY.hub_aliases)
DETRT = (sys.executable, "-m", "detrt")


def make(name: str, weights: Path, folder: Path) -> tuple[list[Any], Reference]:
    """Saves the model as its users would. Returns the arguments of `detrt export`, and the original."""
    if name in DETRS:
        trained, processor = common.transformers_model()
        model = zoo.detr_variant(trained, deep="101" in name, dilation="dc5" in name)
        for part in model, processor:
            part.save_pretrained(folder / "saved")
        return [folder / "saved"], transformers_reference(model, processor)
    if name in CLASSIC:
        model, argument = zoo.classic_detector(name, head_width=None), f"examples.classic:{name}"
    else:
        argument = name
        model = common.torchvision_model(weights) if name == common.FASTER_RCNN else zoo.torchvision_detector(name)
    settle_ties(model)
    torch.save(model.state_dict(), folder / "saved.pth")
    return [argument, "--weights", folder / "saved.pth"], torchvision_reference(model)


def row(name: str, weights: Path, images: list[Path], folder: Path, report: Callable[[str], None]) -> None:
    arguments, reference = make(name, weights, folder)
    path, engine = folder / "model.onnx", folder / "model.engine"
    done = timed(*DETRT, "export", *arguments, "--size", "1344x800", "-o", path)
    if not done.ok:
        return report(f"export failed: {done.output}")
    report(f"export: {done.cost}")

    with closing(CpuBackend(path)) as backend:
        rule, canvas, pairs = backend.manifest.resize, backend.manifest.canvas, []
        for frame in map(read_image, images):
            size = rule.fitted(size_of(frame), canvas)
            found = detect_each(backend, [frame])[0].rescaled(size_of(frame), size)
            pairs.append((reference(resize(frame, size, rule.antialias), canvas), found))
    report(f"same pixels: {compare(pairs, SAME_PIXELS, 100)}")

    for precision in "fp32", "fp16":
        done = timed(*DETRT, "build", path, "--target", "sm86", "--precision", precision)
        outcome = (
            f"{done.seconds:.0f} s, {engine.stat().st_size >> 20} MiB" if done.ok else done.output.splitlines()[-1]
        )
        report(f"TensorRT-RTX {precision}: {outcome}")
    if name not in DETRS:
        emulated = sys.executable, "-m", "tests.doubles.machine", "11.4"
        text = timed(*emulated, *DETRT, "build", path, "--precision", "fp32").output
        report("plugins on the emulated GPU: " + next(line for line in text.splitlines() if "FP32 model" in line))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("names", nargs="*", default=[*TORCHVISION, *CLASSIC, *DETRS])
    parser.add_argument("--weights", type=Path, required=True, help=f"a state dict for {common.FASTER_RCNN}")
    parser.add_argument("--count", type=int, default=3, help="how many images, from the first by name")
    args = parser.parse_intermixed_args()
    for name in args.names:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            row(
                name,
                args.weights,
                list_images([args.images])[: args.count],
                Path(folder),
                lambda text: print(" ", text),
            )


if __name__ == "__main__":
    main()
