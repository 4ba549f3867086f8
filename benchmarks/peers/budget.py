"""A tuned model beside the fastest peer that also stays within an AP budget.

python -m benchmarks.peers.budget original.onnx tuned.onnx CALIBRATION_IMAGES instances.json [--weights person.pth]

Each peer is the stock export on a fixed canvas, with frames fitted and padded as detrt's are. It is tried at ever
smaller sizes while it qualifies, leaving out those at which it is slower than a peer that has qualified already.
So the peers choose their size on the very images that judge them. Needs openvino and nncf.
"""

import argparse
import logging
import pickle
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch

from benchmarks.peers.subjects import Plain, first_result
from detrt import Detector
from detrt.core.detections import Detections, Image, size_of
from detrt.core.files import sha256
from detrt.core.manifest import Manifest
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import evenly
from detrt.evaluation.precision import Scored, difference
from detrt.graph.model import load_model
from detrt.runtime.cpu.backend import resize
from detrt.runtime.cpu.session import open_session
from detrt.tuning.levers import scaled_canvas
from detrt.tuning.shrinker import FITTING_FRAMES
from detrt.video.sources import list_images, read_image
from tests.support import peers as common
from tests.support.openvino import import_openvino, on_openvino

Detect = Callable[[Image], Detections]

SIDES = (800, 736, 672, 608, 544, 480, 416)
_MARGIN = 1.15  # a peer that seems this much slower than one that has qualified is not tried


class Stock:
    """The stock export at one size. Its INT8 forms quantise the convolutions and leave the transformer in float."""

    def __init__(self, manifest: Manifest, side: int, weights: Path | None, frames: list[Path], folder: Path) -> None:
        self.manifest = manifest
        self.weights = weights
        self.frames = frames
        self.path = folder / f"stock-{side}.onnx"
        self.rule = manifest.resize.with_short_side(side)
        self.canvas = scaled_canvas(manifest.canvas, side / manifest.resize.short_side)
        if not self.path.exists():
            self._export()

    def _export(self) -> None:
        if self.weights:
            model = common.torchvision_model(self.weights)
            model.transform.min_size = (min(self.canvas),)
            model.transform.max_size = max(self.canvas)
            plain = Plain(model, first_result)
        else:
            plain = Plain(common.transformers_model()[0], lambda model, x, mask: model(x, mask)[:2])
        feed = self.feed(read_image(self.frames[0]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            example = tuple(map(torch.from_numpy, feed.values()))
            torch.onnx.export(plain, example, self.path, input_names=list(feed), opset_version=17, dynamo=False)

    def feed(self, frame: Image) -> dict[str, np.ndarray]:
        width, height = size = self.rule.fitted(size_of(frame), self.canvas)
        pixels = cv2.dnn.blobFromImage(resize(frame, size, self.rule.antialias), 1 / 255, swapRB=True)
        mean, std = (np.array(each, np.float32)[:, None, None] for each in (self.manifest.mean, self.manifest.std))
        x = np.zeros((1, 3, *self.canvas[::-1]), np.float32)
        if self.weights:  # the model normalises, and must find zeros in the padding then
            x[:] = mean
            x[..., :height, :width] = pixels
            return {"x": x[0]}
        x[..., :height, :width] = (pixels - mean) / std
        mask = np.zeros((1, *self.canvas[::-1]), np.int64)
        mask[:, :height, :width] = 1
        return {"x": x, "mask": mask}

    def detect(self, infer: Callable, frame: Image) -> Detections:
        outputs = infer(self.feed(frame))
        if self.weights:
            return common.as_detections(*outputs).rescaled(
                self.rule.fitted(size_of(frame), self.canvas), size_of(frame)
            )
        return common.detr_detections(*(torch.tensor(output[0]) for output in outputs), size_of(frame))

    def _feeds(self) -> list[dict[str, np.ndarray]]:
        return [self.feed(read_image(path)) for path in self.frames]

    def openvino_fp32(self) -> Callable:
        return on_openvino(str(self.path))

    def onnxruntime_fp32(self) -> Callable:
        return partial(open_session(str(self.path)).run, None)

    def openvino_int8(self) -> Callable:
        path = self.path.with_suffix(".xml")
        if not path.exists():
            openvino = import_openvino()
            import nncf

            model = openvino.Core().read_model(self.path).clone()  # without dead nodes, on which NNCF fails
            rest = nncf.IgnoredScope(patterns=["^(?!.*(backbone|rpn/head/conv|box_head)).*"], validate=False)
            mixed = nncf.QuantizationPreset.MIXED
            model = nncf.quantize(model, nncf.Dataset(self._feeds()), preset=mixed, ignored_scope=rest)
            openvino.save_model(model, path, compress_to_fp16=False)
        return on_openvino(str(path))

    def onnxruntime_int8(self) -> Callable:
        path = self.path.with_suffix(".int8.onnx")
        if not path.exists():
            from onnxruntime import quantization

            logging.disable(logging.WARNING)
            feeds = iter(self._feeds())
            quantization.quantize_static(
                self.path,
                path,
                argparse.Namespace(get_next=lambda: next(feeds, None)),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=[
                    node.name
                    for node in onnx.load(self.path).graph.node
                    if "/backbone/" in node.name and node.op_type in ("Conv", "Relu", "Add", "MaxPool")
                    if "position" not in node.name
                ],
                op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            )
        return partial(open_session(str(path)).run, None)


def processor_seconds(make: Callable[[], Detect], frame: Image) -> float:
    return min(timeit.repeat(partial(make(), frame), timer=time.process_time, repeat=4, number=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "original", "tuned", "frames", "data":
        parser.add_argument(name, type=Path)
    parser.add_argument("--weights", type=Path, help=f"a state dict for {common.FASTER_RCNN}; by default it is DETR")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="more tuned models, such as the front's")
    parser.add_argument("--max-drop", type=float, default=1.0)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the peers and their detections, so that a run can resume"
    )
    args = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    folder = args.keep or Path(scratch.name)
    manifest = load_model(args.original)[1]
    dataset = Dataset.load(args.data)
    categories = dataset.category_ids(manifest.labels)
    paths = list(dataset.images.values())
    calibration = evenly(list_images([args.frames]), FITTING_FRAMES)
    frames = [cv2.resize(read_image(path), (640, 480)) for path in evenly(paths, 16)]
    torch.set_grad_enabled(False)

    def kept(name: str, make: Callable) -> object:
        file = folder / f"{name}.pickle"
        if not file.exists():
            file.write_bytes(pickle.dumps(make()))
        return pickle.loads(file.read_bytes())

    def score(name: str, detect: Callable[[], Detect]) -> Scored:
        return Scored(dataset, categories, kept(name, lambda: list(map(detect(), map(read_image, paths)))))

    def peer(kind: str, side: int) -> Detect:
        stock = Stock(manifest, side, args.weights, calibration, folder)
        return partial(stock.detect, getattr(stock, kind)())

    original = cache(partial(Detector, args.original, conf=0, backend="cpu"))
    reference = score("original", original)
    fastest = float("inf")
    qualified = {}
    print(f"the original: {reference.figures['ap']:.2f} AP on {reference.images} images", flush=True)
    for kind in "openvino_int8", "onnxruntime_int8", "openvino_fp32", "onnxruntime_fp32":
        estimate = 0.0
        for side in SIDES:
            if estimate * side**2 > _MARGIN * fastest:
                continue
            detect = cache(partial(peer, kind, side))
            seconds = kept(f"seconds-{kind}-{side}", partial(processor_seconds, detect, frames[0]))
            estimate = seconds / side**2
            if seconds > _MARGIN * fastest:
                continue
            change = difference(score(f"{kind.replace('onnxruntime_fp32', 'openvino_fp32')}-{side}", detect), reference)
            print(f"{kind} at {side}: {change}", flush=True)
            if change.ap < -args.max_drop:
                break
            fastest = min(fastest, seconds)
            qualified[kind] = side, change

    contenders = {}
    notes = {}
    for path in args.tuned, *args.also:
        name = f"detrt, {path.name}"
        tuned = Detector(path, conf=0, backend="cpu")
        contenders[name] = tuned
        notes[name] = str(difference(score(f"tuned-{sha256(path)[:12]}", lambda tuned=tuned: tuned), reference))
    contenders["detrt, the original"] = original()
    for kind, (side, change) in qualified.items():
        name = f"{kind} at {side}"
        contenders[name] = peer(kind, side)
        notes[name] = str(change)
    common.interleave(contenders, frames, 2, notes)


if __name__ == "__main__":
    main()
