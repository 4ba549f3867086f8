"""The contenders on the CPU, all in FP32."""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import onnx.inliner
import torch

from benchmarks.peers.subjects import Subject
from detrt import Detector
from detrt.core.detections import size_of
from detrt.graph.model import load_model
from detrt.runtime.backend import unpack
from detrt.runtime.cpu.backend import paint_canvas
from detrt.runtime.cpu.rewrites import speed_up
from detrt.runtime.cpu.session import open_session
from tests.support.openvino import on_openvino


def contenders(subject: Subject, folder: Path) -> dict[str, Callable]:
    def ours() -> Callable:
        return Detector(subject.our_export(folder / "ours.onnx"), conf=0, backend="cpu")

    def ours_on_openvino() -> Callable:
        graph, manifest = load_model(subject.our_export(folder / "ours.onnx"))
        infer = on_openvino(onnx.inliner.inline_local_functions(speed_up(graph)).SerializeToString())
        sizes = [(manifest.resize.fitted(size_of(subject.example), manifest.canvas), size_of(subject.example))]
        return lambda frame: unpack(infer(paint_canvas(manifest, [frame])), sizes, manifest)[0]

    def onnx_runtime() -> Callable:
        session = open_session(subject.stock_export(folder / "stock.onnx"))
        return subject.run(lambda x: session.run(None, {"x": x.numpy()}), "cpu")

    def openvino() -> Callable:
        infer = on_openvino(subject.stock_export(folder / "stock.onnx"))
        return subject.run(lambda x: infer([x.numpy()]), "cpu")

    def pytorch() -> Callable:
        return subject.run(copy.deepcopy(subject.model).to(memory_format=torch.channels_last), "cpu")

    makers = {"detrt": ours, "stock export, ONNX Runtime": onnx_runtime}
    if find_spec("openvino"):
        makers |= {"stock export, OpenVINO": openvino, "our graph on OpenVINO (not offered)": ours_on_openvino}
    return makers | {"PyTorch, channels-last": pytorch}
