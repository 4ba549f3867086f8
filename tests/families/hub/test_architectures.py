"""Every model type, small and with seeded weights: against transformers, in FP16, and in TensorRT."""

from importlib.util import find_spec

import cv2
import onnx
from onnx import TensorProto

from detrt.core.files import SAMPLE_PHOTO
from detrt.engines.library import RTX
from detrt.graph import half
from detrt.graph.index import GraphIndex
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image
from tests.doubles import bindings
from tests.support import parser_limits, shapes
from tests.support.half import agreement_in_half, largest_half_values
from tests.support.hub_models import seeded
from tests.support.oracles import assert_same_detections, transformers_detections
from tests.support.plan_costs import cost_of

PHOTO = read_image(SAMPLE_PHOTO)


def test_it_detects_what_transformers_does(each_export):
    model_type, path = each_export
    manifest = load_model(path)[1]
    size = manifest.resize.stretch or manifest.canvas  # so that no rounding of a resized frame comes between
    frames = [cv2.resize(PHOTO, size), shapes.scene(1, size)[0], shapes.scene(2, size)[0]]  # one slot stays empty
    model, processor = seeded(model_type)
    expected = [transformers_detections(model, processor, frame) for frame in frames]
    assert_same_detections(expected, detect_each(CpuBackend(path), frames), manifest.max_detections, at_least=50)


def test_coordinates_and_choices_are_fp32(each_export):
    model, _ = load_model(each_export[1])
    half.mark_trunk(model)
    half.convert_trunk(model)
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    index = GraphIndex(model.graph)
    for node in model.graph.node:
        kind = index.types[node.output[0]].element_type
        if node.op_type in ("Conv", "Gemm"):
            assert kind == TensorProto.FLOAT16, node.name
        if node.op_type in ("GridSample", "TopK", "Sin", "Cos", "Log", "Exp", "Sqrt"):
            assert kind == TensorProto.FLOAT, node.name
        if node.op_type in ("GridSample", "Sin", "Sqrt"):  # and were not rounded on the way there
            assert index.producer[node.input[-1]].op_type != "Cast", node.name


def test_fp16_has_the_range_and_the_precision(each_export, tmp_path):
    _, path = each_export
    for name, value in largest_half_values(path, [PHOTO]).items():
        assert value < 65504 / 4, name
    agreement = agreement_in_half(path, [PHOTO, *(shapes.scene(seed)[0] for seed in range(5))], tmp_path, 0.1)
    assert agreement.verdict == "passed", str(agreement)


def test_jetpack_6_can_parse_it(each_export):
    assert not parser_limits.faults(load_model(each_export[1])[0])


def test_its_plan_never_waits_for_the_host(each_export):
    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    cost = cost_of(each_export[1])
    assert (cost.host_waits, len(cost.kernels) > 20) == (0, True)
