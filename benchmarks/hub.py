"""transformers' newer DETRs: parity, FP16, TensorRT, and the CPU's time beside their stock export.

python -m benchmarks.hub IMAGES [MODEL_TYPE...]

Table Transformer has its real weights. The others have seeded ones, in the smallest published size of their kind.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import cv2
import onnxruntime
import torch
import transformers

import detrt
from detrt.core.detections import Image, size_of
from detrt.core.matching import SAME_PIXELS, compare
from detrt.evaluation.latency import take_turns
from detrt.families.hub.library import without_checks
from detrt.graph.model import load_model
from detrt.runtime.cpu.session import usable_cores
from detrt.video.sources import list_images, read_image
from tests.support import hub_models, pages, parser_limits, shapes
from tests.support.half import agreement_in_half, largest_half_values
from tests.support.oracles import transformers_detections
from tests.support.plan_costs import cost_of

REAL = {"table-transformer": "microsoft/table-transformer-detection", "detr": "facebook/detr-resnet-50"}
FRAME = (640, 480)
PAGE = (850, 1100)


def load(model_type: str) -> tuple:
    if model_type not in REAL:
        return hub_models.seeded(model_type, hub_models.PUBLISHED)
    model = transformers.AutoModelForObjectDetection.from_pretrained(REAL[model_type])
    return model.eval(), transformers.AutoImageProcessor.from_pretrained(REAL[model_type])


class LogitsAndBoxes(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.model(pixel_values)
        return outputs.logits, outputs.pred_boxes


def stock_detector(model: Any, processor: Any, example: Image, path: Path) -> Callable[[Image], object]:
    """torch.onnx.export at this frame's exact size and with no mask, between the processor's two steps."""

    def prepare(frame: Image) -> torch.Tensor:
        return processor(images=cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), return_tensors="pt")["pixel_values"]

    with without_checks(), torch.no_grad():
        torch.onnx.export(LogitsAndBoxes(model).eval(), (prepare(example),), path, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow PyTorch's steps
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def detect(frame: Image) -> object:
        logits, boxes = map(torch.from_numpy, session.run(None, {"pixel_values": prepare(frame).numpy()}))
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        return processor.post_process_object_detection(outputs, target_sizes=[frame.shape[:2]])

    return detect


def rows(model_type: str, photos: list[Image], folder: Path) -> Iterator[str]:
    model, processor = load(model_type)
    frames = [cv2.resize(photo, FRAME) for photo in photos]
    if model_type == "table-transformer":
        frames = [pages.page(seed, PAGE)[0] for seed in range(len(photos))]
    path = folder / "model.onnx"
    source = hub_models.saved(folder / "saved", model, processor)
    manifest = detrt.export_onnx(source, path, like=size_of(frames[0]))
    width, height = manifest.resize.stretch or manifest.canvas
    yield f"{'real' if model_type in REAL else 'seeded'} weights, {width}x{height}, checked: {manifest.checked}"

    with detrt.Detector(path, conf=0) as detector:
        stock = stock_detector(model, processor, frames[0], folder / "stock.onnx")
        rounds = 30 if manifest.resize.stretch else 6  # those that keep the aspect ratio take seconds
        times = take_turns({"ours": detector, "theirs": stock}, frames[:1] * rounds, warm_up=1)
        ours, theirs = median(times["ours"]), median(times["theirs"])
        yield f"CPU: {ours:.0f} ms, against {theirs:.0f} ms for the stock export: {theirs / ours:.2f}x"
        exact = [cv2.resize(frame, (width, height)) for frame in frames]
        with torch.no_grad():
            processor.do_resize = False
            pairs = [(transformers_detections(model, processor, frame), detector(frame)) for frame in exact]
    yield f"parity: {compare(pairs, SAME_PIXELS, manifest.max_detections)}"
    yield f"FP16 rounding: {agreement_in_half(path, frames, folder)}"
    if model_type != "deformable_detr":  # all its tensors at once would take too much memory
        yield f"FP16's largest value: {max(largest_half_values(path, frames[:1]).values()):.0f}"
    yield f"TensorRT 10.3's parser: {', '.join(parser_limits.faults(load_model(path)[0])) or 'no objection'}"
    yield f"TensorRT-RTX, FP16: {cost_of(path)}"


def trained_rounding(folder: Path) -> str:
    """LW-DETR gives each rank of proposal its own query. Seeded ones are unrelated, so FP16 needs trained ones."""
    model, processor = hub_models.train("lw_detr", rate=3e-3, group_detr=1)
    detrt.export_onnx(hub_models.saved(folder / "saved", model, processor), folder / "model.onnx")
    return str(agreement_in_half(folder / "model.onnx", [shapes.scene(seed)[0] for seed in range(100)], folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("model_types", nargs="*", default=[*hub_models.PUBLISHED, *REAL])
    parser.add_argument("--count", type=int, default=3, help="how many images, from the first by name")
    args = parser.parse_intermixed_args()
    photos = [read_image(path) for path in list_images([args.images])[: args.count]]
    for model_type in args.model_types:
        print(model_type)
        with tempfile.TemporaryDirectory() as folder:
            for row in rows(model_type, photos, Path(folder)):
                print(" ", row, flush=True)
            if model_type == "lw_detr":
                print("  FP16 rounding, small and trained on shapes:", trained_rounding(Path(folder)))


if __name__ == "__main__":
    main()
