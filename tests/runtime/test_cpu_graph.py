from functools import partial

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from detrt.core.files import SAMPLE_PHOTO
from detrt.core.manifest import Quantization
from detrt.core.matching import drift
from detrt.evaluation.passes import detect_all
from detrt.graph.model import load_model
from detrt.graph.writer import rewrite
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu import rewrites as cpu_graph
from detrt.runtime.cpu import winograd
from detrt.runtime.cpu.backend import CpuBackend
from detrt.runtime.cpu.session import open_session, settings_for
from detrt.tuning.shrinker import Shrinker
from detrt.video.sources import read_image
from tests.support import oracles, shapes


@pytest.fixture
def everywhere(monkeypatch):
    for name, value in {"MIN_CHANNELS": 1, "MIN_PIXELS": 1, "TILES_AT_ONCE": 7}.items():
        monkeypatch.setattr(winograd, name, value)


@pytest.mark.parametrize(
    ("settings", "group", "rewritten"),
    [
        ("pads = [1, 1, 1, 1]", 1, True),
        ("pads = [0, 0, 0, 0]", 1, False),
        ("pads = [1, 1, 1, 1], strides = [2, 2]", 1, False),
        ("pads = [1, 1, 1, 1], dilations = [2, 2]", 1, False),
        ("pads = [1, 1, 1, 1]", 2, False),
    ],
)
@pytest.mark.parametrize("shape", [(1, 6, 8, 8), (3, 6, 13, 18), (2, 6, 5, 7)])
def test_winograd_gives_the_convolution(everywhere, shape, settings, group, rewritten):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g (float{list(shape)} x) => (float[?, ?, ?, ?] y) {{ y = Conv <group = {group}, {settings}> (x, w, b) }}""")
    for name, size in ("w", (10, 6 // group, 3, 3)), ("b", 10):
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(size, np.float32), name))
    feed = {"x": random.standard_normal(shape, np.float32)}
    expected = open_session(model.SerializeToString()).run(None, feed)
    rewrite(model, winograd.winograd)
    assert (len(model.graph.node) > 1) == rewritten
    np.testing.assert_allclose(open_session(model.SerializeToString()).run(None, feed), expected, atol=2e-4)


def test_the_rewritten_model_detects_what_the_file_does(everywhere, tiny_batch_onnx):
    frames, fast = list(shapes.awkward_frames().values()), CpuBackend(tiny_batch_onnx)
    names = " ".join(name for name, _ in fast.time_layers(frames[:1]))
    assert ("winograd" in names, "RoiAlign " in names) == (True, False)
    expected = detect_each(CpuBackend(tiny_batch_onnx, as_is=True), frames)
    oracles.assert_same_detections(expected, detect_each(fast, frames), 30, at_least=30)


def quantised(body, shape, constants):
    """A graph that reads `x` through Q/DQ as `d`, a feed for it, and what it gives."""
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g (float{list(shape)} x) => (float[?, ?, ?, ?] y) <float s = {{0.03}}, uint8 z = {{100}}> {{
            q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)  {body} }}""")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    model = onnx.shape_inference.infer_shapes(model)
    feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    return model, feed, open_session(model.SerializeToString(), ["disable_quant_qdq"]).run(None, feed)


@pytest.mark.parametrize(
    ("shape", "stride", "rewritten"), [((2, 3, 12, 20), 2, True), ((1, 3, 13, 20), 2, False), ((1, 3, 8, 8), 1, False)]
)
def test_the_stem_over_cells_gives_the_convolution(shape, stride, rewritten):
    random = np.random.default_rng(0)
    body = f"""w = DequantizeLinear <axis = 0> (steps, scale)
        c = Conv <strides = [{stride}, {stride}], pads = [3, 3, 3, 3]> (d, w)
        r = QuantizeLinear (c, unit, z)  y = DequantizeLinear (r, unit, z)"""
    steps, scale = random.integers(-127, 127, (16, 3, 7, 7), np.int8), random.random(16, np.float32) / 100
    model, feed, expected = quantised(body, shape, {"steps": steps, "scale": scale, "unit": np.float32(0.2)})
    rewrite(model, cpu_graph.stem)
    assert (len(model.graph.node) > 6) == rewritten
    (found,) = open_session(model, settings_for(Quantization("cpu", "percentile", 1))).run(None, feed)
    assert len(np.unique(found)) > 50
    assert np.mean(found == expected[0]) > 0.99


@pytest.mark.parametrize(("settings", "rewritten"), [("strides = [1, 1]", True), ("strides = [2, 2]", False)])
def test_a_pointwise_layer_on_integers_gives_the_convolution(settings, rewritten):
    weight = np.random.default_rng(0).standard_normal((3, 40, 1, 1), np.float32) * [[[[1]]], [[[1e-3]]], [[[0]]]]
    constants = {"w": weight.astype(np.float32), "b": np.float32([1, 0, 2])}
    model, feed, expected = quantised(f"y = Conv <{settings}> (d, w, b)", (2, 40, 5, 6), constants)
    rewrite(model, cpu_graph.pointwise)
    assert any(node.op_type == "DequantizeLinear" for node in model.graph.node) != rewritten
    (found,) = open_session(model).run(None, feed)
    assert (np.abs(found - expected[0]).max((0, 2, 3)) <= [1e-3, 1e-6, 0]).all()


def test_an_int8_model_is_rewritten_for_the_cpu_and_detects_what_the_file_does(tiny_onnx, labelled):
    paths = sorted(labelled.parent.glob("*.png"))[:20]
    make = partial(Shrinker(lambda _: load_model(tiny_onnx)[0], paths, "cpu").make, {"int8_share": 1})
    assert {"planar", "pointwise"} <= {node.name.partition("/")[0] for node in cpu_graph.speed_up(make()).graph.node}
    expected, found = (detect_all(CpuBackend(make(), as_is=as_is), paths) for as_is in (True, False))
    assert sum(map(len, expected)) > 50
    assert drift(zip(expected, found, strict=True)) < 0.01


def test_detr_with_flash_attention_detects_what_the_file_does(detr_onnx):
    photo, fast = read_image(SAMPLE_PHOTO), CpuBackend(detr_onnx)
    frames = [photo, photo[:200].copy(), photo[:, :250].copy()]  # each has other padding, and the last an empty slot
    kinds = [name.split()[0] for name, _ in fast.time_layers(frames[:1])]
    assert kinds.count("MultiHeadAttention") == 16  # of 18: the decoder's first queries are constants
    expected = detect_each(CpuBackend(detr_onnx, as_is=True), frames)
    oracles.assert_same_detections(expected, detect_each(fast, frames), 100, at_least=30)
