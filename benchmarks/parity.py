"""Exported models against torchvision and transformers, on a folder of images.

python -m benchmarks.parity IMAGES --weights person.pth
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torchvision.models.detection.image_list import ImageList

from benchmarks import common
from detrt import export_onnx
from detrt.canvas import ResizeRule, Size
from detrt.detections import Detections, Image, size_of
from detrt.matching import RAW_FRAME, SAME_PIXELS, compare
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu import CpuBackend, resize
from detrt.runtime.sources import list_images, read_image

Reference = Callable[[Image, Size | None], Detections]  # a raw frame, or a scaled one and its canvas


def _padded(pixels: torch.Tensor, canvas: Size) -> torch.Tensor:
    return torch.nn.functional.pad(pixels, (0, canvas[0] - pixels.shape[-1], 0, canvas[1] - pixels.shape[-2]))


def torchvision_reference(model: torch.nn.Module) -> Reference:
    @torch.no_grad()
    def detect(frame: Image, canvas: Size | None) -> Detections:
        pixels = common.rgb_tensor(frame) / 255
        if canvas is None:
            (found,) = model([pixels])
        else:
            images = ImageList(_padded(model.transform.normalize(pixels)[None], canvas), [frame.shape[:2]])
            features = model.backbone(images.tensors)
            (found,), _ = model.roi_heads(features, model.rpn(images, features)[0], images.image_sizes)
        return common.as_detections(found["boxes"], found["scores"], found["labels"])

    return detect


def transformers_reference(model: torch.nn.Module, processor: Callable[..., dict]) -> Reference:
    @torch.no_grad()
    def detect(frame: Image, canvas: Size | None) -> Detections:
        inputs = processor(common.rgb_tensor(frame), do_resize=canvas is None, return_tensors="pt")
        output = model(**{name: _padded(value, canvas) if canvas else value for name, value in inputs.items()})
        size = size_of(frame)
        return common.detr_detections(output.logits[0], output.pred_boxes[0], size).rescaled(size, size)

    return detect


def report(name: str, weights: Path | None, rule: ResizeRule, reference: Reference, frames: list[Image]) -> None:
    """Each frame runs on the canvas fitted to it, so there is one export per canvas."""
    by_canvas = defaultdict(list)
    for frame in frames:
        by_canvas[rule.canvas_for(size_of(frame))].append(frame)
    same, raw = [], []
    for canvas, group in by_canvas.items():
        with tempfile.TemporaryDirectory() as folder:
            export_onnx(name, Path(folder) / "model.onnx", weights=weights, size=canvas)
            with closing(CpuBackend(Path(folder) / "model.onnx")) as backend:
                for frame, found in zip(group, detect_each(backend, group), strict=True):
                    size = rule.scaled(size_of(frame))
                    raw.append((reference(frame, None), found))
                    expected = reference(resize(frame, size, rule.antialias), canvas)
                    same.append((expected, found.rescaled(size_of(frame), size)))
    print(f"{name}: {len(frames)} images on {len(by_canvas)} canvases")
    print("  same pixels:", compare(same, SAME_PIXELS, 100))
    print("  raw frame:  ", compare(raw, RAW_FRAME, 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--weights", type=Path, required=True, help=f"a state dict for {common.FASTER_RCNN}")
    parser.add_argument("--count", type=int, default=50, help="how many images, from the first by name")
    args = parser.parse_args()
    frames = [read_image(path) for path in list_images([args.images])[: args.count]]
    reference = transformers_reference(*common.transformers_model())
    report(common.DETR, None, ResizeRule("detr"), reference, frames)
    reference = torchvision_reference(common.torchvision_model(args.weights))
    report(common.FASTER_RCNN, args.weights, ResizeRule("torchvision"), reference, frames)


if __name__ == "__main__":
    main()
