"""What TensorRT-RTX makes of the graphs that it is given, and that streamlining changes no result."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from detrt.core.files import SAMPLE_PHOTO
from detrt.engines import builder
from detrt.engines.library import RTX, Library
from detrt.graph.model import load_model
from detrt.graph.streamlining import streamline
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image
from tests.doubles import bindings
from tests.support import oracles, shapes
from tests.support import plan_costs as plans

STORED = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("path", sorted(STORED.glob("v*/model.onnx")), ids=lambda path: path.parent.name)
def test_a_file_exported_earlier_is_streamlined_and_detects_the_same(path):
    lean, frames = streamline(load_model(path)[0]), list(shapes.awkward_frames().values())
    assert {"normalisation", "joined"} <= {node.name.partition("/")[0] for node in lean.graph.node}
    expected = detect_each(CpuBackend(path, as_is=True), frames)
    oracles.assert_same_detections(expected, detect_each(CpuBackend(lean, as_is=True), frames), 30, at_least=20)


def test_a_streamlined_detr_detects_the_same_beside_padding(detr_onnx):
    frames = [read_image(SAMPLE_PHOTO)[:300]]
    found = detect_each(CpuBackend(streamline(load_model(detr_onnx)[0])), frames)
    oracles.assert_same_detections(detect_each(CpuBackend(detr_onnx), frames), found, 100, at_least=5)


@pytest.mark.parametrize(("model", "saved_megabytes"), [("tiny_onnx", 0.5), ("detr_onnx", 12)])
def test_a_plan_never_waits_for_the_host_and_touches_less_than_the_graph_as_exported(
    model, saved_megabytes, request, monkeypatch
):
    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    path = request.getfixturevalue(model)
    lean = plans.cost_of(path)
    assert (lean.host_waits, len(lean.kernels) > 50) == (0, True)
    monkeypatch.setattr(builder, "streamline", lambda model: model)
    monkeypatch.setattr(Library, "fuses_gathers", False)
    monkeypatch.setattr(builder, "MAX_GATHERED", 200_000)
    assert plans.cost_of(path).megabytes - lean.megabytes > saved_megabytes


def test_roi_align_stores_nothing_that_it_gathers(tiny_onnx):
    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    gathered_megabytes = 150 * 5 * 5 * 16 * 16 * 2 / 1e6  # boxes, bins, taps, channels, bytes
    assert max(kernel.megabytes for kernel in plans.cost_of(tiny_onnx).kernels) < gathered_megabytes / 2


def test_a_wait_for_the_host_is_seen():
    import onnx.parser

    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    halving = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        g (float[64] x) => (float[64] y) <bool yes = {1}, float half = {0.5}> {
            y = Loop ("", yes, x) <body = b (int64 i, bool go, float[64] a) => (bool large, float[64] less) {
                less = Mul (a, half)  most = ReduceMax <keepdims = 0> (less)  large = Greater (most, half) }> }""")
    assert plans.cost_of_graph(halving, "fp32").host_waits == 1
