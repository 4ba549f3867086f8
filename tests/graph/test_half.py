"""FP16. ONNX Runtime computes it in FP32, so rounding and range are simulated and asserted here."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from detrt.core.errors import DetrtError
from detrt.core.files import SAMPLE_PHOTO
from detrt.core.matching import ENGINE, compare
from detrt.graph import half
from detrt.graph.model import detection_nodes, load_model, tensor_types
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image
from tests.support import shapes
from tests.support.half import agreement_in_half, largest_half_values, simulate_half


@pytest.fixture(params=["tiny_batch_onnx", "detr_onnx"])
def case(request):
    """A model, and frames that leave one slot of its batch empty."""
    frames = [read_image(SAMPLE_PHOTO)] if request.param == "detr_onnx" else list(shapes.awkward_frames().values())[:3]
    return request.getfixturevalue(request.param), frames


def converted(path):
    model, manifest = load_model(path)
    half.mark_trunk(model)
    half.convert_trunk(model)
    return model, manifest


def test_weighted_layers_are_fp16_and_delicate_arithmetic_is_not(case):
    model, _ = converted(case[0])
    types = tensor_types(model.graph)
    for node in model.graph.node:
        kind = types[node.output[0]][0]
        if node.op_type in ("Conv", "Gemm", "MatMul", "MultiLevelRoIAlign"):
            assert kind == TensorProto.FLOAT16, node.name
        if node.op_type in ("LayerNormalization", "Sin", "Cos", "Exp", "Sigmoid", "TopK", "BatchedNMS", "Min"):
            assert kind == TensorProto.FLOAT, node.name
    assert all(types[node.input[0]][0] == TensorProto.FLOAT for node in detection_nodes(model))
    del model.functions[:]
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def test_every_fp16_tensor_stays_in_range(case):
    largest = largest_half_values(*case)
    assert len(largest) > 40
    for name, value in largest.items():
        assert value < 65504 / 4, name  # false for NaN too


def test_detections_survive_rounding_every_fp16_tensor(case, tmp_path):
    agreement = agreement_in_half(*case, tmp_path)
    assert agreement.verdict == "passed", str(agreement)
    assert agreement.worst_score > 1e-5  # the rounding did happen


def test_the_self_tests_model_passes_with_room_to_spare(squares, tmp_path):
    onnx.save(simulate_half(load_model(squares)[0]), tmp_path / "rounded.onnx")
    frames = [read_image(path) for path in squares.with_name("scenes").iterdir()]
    sides = (detect_each(CpuBackend(file, as_is=True), frames) for file in (squares, tmp_path / "rounded.onnx"))
    agreement = compare(zip(*sides, strict=True), ENGINE["fp16"])
    assert (agreement.matched, agreement.total, 0 < agreement.worst_score < 0.01) == (240, 240, True)


def test_a_weight_past_the_range_is_refused(tiny_onnx):
    model, _ = load_model(tiny_onnx)
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, 1e5, np.float32), name))
    half.mark_trunk(model)
    with pytest.raises(DetrtError, match="past FP16's range"):
        half.convert_trunk(model)
