import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from detrt.calibration.network import Network
from detrt.calibration.statistics import Observed
from detrt.core.files import SAMPLE_PHOTO
from detrt.core.matching import drift
from detrt.evaluation.passes import detect_all
from detrt.graph.model import load_model
from detrt.runtime.cpu.backend import CpuBackend
from detrt.runtime.cpu.session import open_session
from detrt.tuning.allotment import places
from detrt.tuning.low_rank import Factors, saved_by_splitting, separable, separated
from detrt.tuning.shrinker import Shrinker

RANDOM = np.random.default_rng(0)
INPUT = RANDOM.standard_normal((2, 32, 13, 18), np.float32) + 1


def convolution(weight, settings):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g (float{list(INPUT.shape)} x) => (float[?, ?, ?, ?] y) {{ y = Conv <{settings}> (x, w, b) }}""")
    for name, value in ("w", weight), ("b", np.arange(len(weight))):
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    return onnx.shape_inference.infer_shapes(model)


def split(weight, settings, x, rank):
    """The relative error on `x`."""
    model, seen = convolution(weight, settings), Observed(32, covariance=True)
    (expected,) = open_session(model.SerializeToString()).run(None, {"x": x})
    seen.add(np.moveaxis(x, 1, -1).reshape(-1, 32).astype(np.float16))
    seen.update()
    network = Network(model)
    factors = Factors.of(network, network.layers["y"], {"x": seen})
    model = separated(network, {factors: rank})
    onnx.checker.check_model(model, full_check=True)
    (found,) = open_session(model.SerializeToString()).run(None, {"x": x})
    assert network.macs - Network(model).macs == pytest.approx(saved_by_splitting({factors: rank}))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "settings",
    [
        "pads = [1, 1, 1, 1], kernel_shape = [3, 3]",
        "pads = [1, 1, 1, 1], strides = [2, 2]",
        "pads = [2, 1, 2, 0], dilations = [2, 1]",
        "strides = [1, 2]",
    ],
)
def test_a_convolution_of_low_rank_is_split_with_no_change_even_at_the_borders(settings):
    weight = np.einsum("rcy,orx->ocyx", RANDOM.normal(size=(16, 32, 3)), RANDOM.normal(size=(48, 16, 3)))
    assert split(weight, settings, INPUT, 16) < 1e-4


def test_the_rank_is_spent_on_what_the_frames_hold():
    weight, mixing = RANDOM.normal(size=(48, 32, 3, 3)), RANDOM.standard_normal((32, 5), np.float32)
    few = np.einsum("cr,brhw->bchw", mixing, INPUT[:, :5])
    assert split(weight, "pads = [1, 1, 1, 1]", few, 16) < 0.01 < 0.3 < split(weight, "pads = [1, 1, 1, 1]", INPUT, 16)


def test_detr_detects_the_same_with_a_twentieth_less_work(detr_onnx):
    network, photos = Network(load_model(detr_onnx)[0]), [SAMPLE_PHOTO, SAMPLE_PHOTO.parents[2] / "examples/coffee.jpg"]
    names = places(network, separable(network))
    assert len(set(names)) == 16
    shrinker = Shrinker(lambda _: load_model(detr_onnx)[0], photos, "cpu")
    shrinker.sensitivities = {f"--low-rank {name}": 1.0 for name in names}  # measuring them takes a minute
    model = shrinker.make({"low_rank": 0.05})
    assert Network(onnx.load_model_from_string(model.SerializeToString())).macs <= 0.95 * network.macs
    expected, found = (detect_all(CpuBackend(each), photos) for each in (detr_onnx, model))
    assert all(each.confidence.max() > 0.9 for each in expected)
    assert drift(zip(expected, found, strict=True)) < 0.1
