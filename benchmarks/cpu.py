"""Frame to boxes on the CPU, in FP32: detrt beside PyTorch and the stock ONNX export, taking turns.

python -m benchmarks.cpu VIDEO --weights person.pth [--frame 1920x1080]
"""

import argparse
import itertools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import torch

from benchmarks import common
from detrt import Detector, export_onnx
from detrt.detections import Image, size_of
from detrt.runtime.cpu import open_session
from detrt.runtime.sources import Source

Contenders = dict[str, Callable[[Image], object]]


def stock_session(model: torch.nn.Module, example: object, folder: Path) -> Callable[..., list]:
    """The export that the model's own documentation describes, at a fixed size, on our session settings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), folder / "stock.onnx", input_names=["x"], opset_version=17, dynamo=False)
    session = open_session(str(folder / "stock.onnx"))
    return lambda pixels: session.run(None, {"x": pixels.numpy()})


def faster_rcnn_peers(weights: Path, frame: Image, folder: Path) -> Contenders:
    def pixels(image: Image) -> torch.Tensor:
        return common.rgb_tensor(image).contiguous() / 255

    stock = stock_session(common.torchvision_model(weights), [pixels(frame)], folder)
    model = common.torchvision_model(weights).to(memory_format=torch.channels_last)
    return {
        "stock export, ONNX Runtime": lambda image: stock(pixels(image)),
        "PyTorch, channels-last": lambda image: model([pixels(image)]),
    }


def detr_peers(frame: Image, folder: Path) -> Contenders:
    def pixels(image: Image) -> torch.Tensor:
        return processor(common.rgb_tensor(image), return_tensors="pt")["pixel_values"]

    def finish(outputs: list, image: Image) -> object:
        return common.detr_detections(torch.as_tensor(outputs[0][0]), torch.as_tensor(outputs[1][0]), size_of(image))

    class Heads(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return self.model(x)[:2]

    model, processor = common.transformers_model()
    stock = stock_session(Heads().eval(), pixels(frame), folder)
    model.to(memory_format=torch.channels_last)
    return {
        "stock export, ONNX Runtime": lambda image: finish(stock(pixels(image)), image),
        "PyTorch, channels-last": lambda image: finish(model(pixels(image)), image),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--weights", type=Path, required=True, help=f"a state dict for {common.FASTER_RCNN}")
    parser.add_argument("--frame", metavar="WxH", help="resize the video to this first")
    parser.add_argument("--count", type=int, default=20)
    args = parser.parse_args()
    frames = [frame.image for frame in itertools.islice(Source.parse(args.video).frames(), 0, 12 * args.count, 12)]
    if args.frame:
        frames = [cv2.resize(frame, tuple(map(int, args.frame.split("x")))) for frame in frames]
    for name, weights in (common.DETR, None), (common.FASTER_RCNN, args.weights):
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder = Path(scratch)
            canvas = export_onnx(name, folder / "ours.onnx", weights=weights, like=size_of(frames[0])).canvas
            peers = faster_rcnn_peers(weights, frames[0], folder) if weights else detr_peers(frames[0], folder)
            print(f"{name}: {len(frames)} frames of {size_of(frames[0])} on a canvas of {canvas}; median (range)")
            with Detector(folder / "ours.onnx", backend="cpu") as detect:
                common.interleave({"detrt, ONNX Runtime": detect, **peers}, frames)


if __name__ == "__main__":
    main()
