from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from detrt import build_engine
from detrt.core.matching import ENGINE, SAME_PIXELS, compare
from detrt.engines.builder import prepare
from detrt.engines.fallbacks import BuildSettings
from detrt.graph.model import manifest_of
from detrt.graph.qdq import remove_qdq
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu import session
from detrt.runtime.cpu.backend import CpuBackend
from tests.doubles import bindings
from tests.support.qdq_lint import faults


def agreement(case, candidate, tolerance):
    sides = case.original(), detect_each(candidate, case.frames)
    return compare(zip(*sides, strict=True), tolerance, candidate.manifest.max_detections)


def test_equalising_alone_changes_no_detection(case):
    assert max(np.ptp(np.log2(factors)) for factors in case.recipe.factors.values()) > 0.5
    result = agreement(case, CpuBackend(case.apply([])), SAME_PIXELS)
    assert (result.verdict, result.matched > 20) == ("passed", True), str(result)


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_all_blocks_in_int8_detect_the_same_things(case, target):
    result = agreement(case, CpuBackend(case.apply(target=target)), ENGINE["int8"])
    assert (result.verdict, result.worst_score > 1e-3) == ("passed", True), str(result)


@pytest.mark.parametrize("strongly_typed", [False, True])
def test_the_graph_that_tensorrt_is_given_keeps_its_rules(case, strongly_typed):
    library = SimpleNamespace(strongly_typed=lambda precision: strongly_typed)
    for blocks in case.network.blocks, case.network.blocks[::2]:
        model = prepare(case.apply(blocks), library, BuildSettings("int8", plugins=True))
        assert faults(model) == set()
        int8 = [
            tensor for tensor in model.graph.initializer if tensor.data_type == tensor.INT8 and len(tensor.dims) > 1
        ]
        assert len(int8) == sum(len(block.layers) for block in blocks)


def test_the_lint_can_fail(tiny):
    assert faults(tiny.apply(target="cpu")) >= {
        "zero point 0",
        "float bias",
        "DQ feeds only weighted layers and additions",
    }
    model = tiny.apply()
    for node in model.graph.node:
        if node.op_type == "Add":
            node.input[:] = [name.removesuffix("/rounded") for name in node.input]
    scale = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("/scale"))
    scale.CopyFrom(numpy_helper.from_array(np.float16([1, 0]), scale.name))
    assert faults(model) >= {
        "quantised residual",
        "per-tensor activations",
        "positive scales",
        "scale type equals tensor type",
    }


def test_for_the_cpu_every_layer_becomes_an_integer_kernel(case, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(case.apply(target="cpu").SerializeToString(), options)
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert kinds["QLinearConv"] + kinds["QGemm"] == sum(len(block.layers) for block in case.network.blocks)
    assert kinds["QLinearAdd"] >= 2


def test_a_cpu_that_would_saturate_gets_the_exact_kernels(tiny, monkeypatch):
    model = tiny.apply(target="cpu")
    monkeypatch.setattr(session, "_saturates", lambda: True)
    assert session.settings_for(manifest_of(model).quantization) == ["x64quantprecision"]
    assert agreement(tiny, CpuBackend(model), ENGINE["int8"]).verdict == "passed"


def test_without_its_qdq_nodes_the_model_is_nearly_the_original(tiny):
    remove_qdq(model := tiny.apply())
    assert not [node for node in model.graph.node if "Linear" in node.op_type]
    assert agreement(tiny, CpuBackend(model), ENGINE["fp16"]).verdict == "passed"


def test_detr_keeps_its_heads_in_float_and_tensorrt_rtx_builds_it(detr, tmp_path):
    bindings.require(find_spec("tensorrt_rtx"), "TensorRT-RTX is not installed")
    model = detr.apply()
    assert 0.85 < manifest_of(model).quantization.share < 1
    assert all(len(layer.weight) not in (4, 92) for block in detr.network.blocks for layer in block.layers)
    onnx.save(model, tmp_path / "a.onnx")
    build_engine(tmp_path / "a.onnx", tmp_path / "a.engine", target="sm86")
    assert (tmp_path / "a.engine").stat().st_size < 0.45 * detr.path.stat().st_size  # FP16 is over half
