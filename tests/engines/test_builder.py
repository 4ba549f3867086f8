"""Our own builder code on TensorRT-RTX, which really parses and builds with no GPU."""

import hashlib
import json
from dataclasses import replace
from importlib.util import find_spec

import onnx
import pytest

from detrt import DetrtError, build_engine
from detrt.engines.library import RTX, load_library
from detrt.engines.pinning import pin_outside_trunk
from detrt.engines.sidecar import Sidecar
from detrt.graph import half, lowering
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from tests.doubles import bindings
from tests.support import oracles, shapes


@pytest.fixture
def rtx():
    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    return load_library(RTX)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model", ["tiny_batch_onnx", "detr_onnx"])
def test_builds_a_plain_plan_and_a_sidecar(rtx, model, precision, request, tmp_path):
    path, engine = request.getfixturevalue(model), tmp_path / "model.engine"
    build_engine(path, engine, precision=precision, target="sm86")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.engine", "model.engine.json"]
    plan, facts = engine.read_bytes(), json.loads((tmp_path / "model.engine.json").read_text())
    assert plan[1:4] == b"trt"  # TensorRT's own magic comes first
    assert facts["sha256"] == hashlib.sha256(plan).hexdigest()
    assert (facts["capability"], facts["version"], facts["plugins"], facts["checked"]) == (86, rtx.version, {}, False)
    assert Sidecar.load(engine).manifest == load_model(path)[1]
    if model == "detr_onnx":
        assert (len(plan) < 0.7 * path.stat().st_size) == (precision == "fp16")
        assert "person" in {found["label"] for found in facts["references"][0]["detections"]}


def test_a_calibrated_model_builds_at_int8_and_at_nothing_else(rtx, tiny_onnx, tiny_int8, tmp_path):
    assert build_engine(tiny_int8, tmp_path / "a.engine", target="sm86").precision == "int8"
    assert Sidecar.load(tmp_path / "a.engine").manifest.quantization.share >= 0.8
    for model, options, message in (
        (tiny_int8, {"precision": "fp16"}, "build the original model"),
        (tiny_int8, {"calib": tmp_path}, "calibrated already"),
        (tiny_onnx, {"precision": "int8"}, "Add calib="),
        (tiny_onnx, {"max_drop": 2}, "max_drop applies only with calib"),
    ):
        with pytest.raises(DetrtError, match=message):
            build_engine(model, tmp_path / "b.engine", target="sm86", **options)


def test_the_plugin_free_model_detects_the_same(tiny_batch_onnx, tmp_path):
    lowered = lowering.to_standard_operators(load_model(tiny_batch_onnx)[0])
    assert not {node.op_type for node in lowered.graph.node} & {"RoiAlign", "NonMaxSuppression", "NonZero", "If"}
    onnx.save(lowered, tmp_path / "lowered.onnx")
    frames = list(shapes.awkward_frames().values())
    expected, found = (detect_each(CpuBackend(path), frames) for path in (tiny_batch_onnx, tmp_path / "lowered.onnx"))
    oracles.assert_same_detections(expected, found, 30, at_least=30)


@pytest.mark.parametrize(
    ("target", "advice"),
    [("sm87", "Copy the ONNX file"), ("orin", "Copy the ONNX file"), ("sm90", "sm86"), ("x", "sm86")],
)
def test_targets_that_cannot_be_built_here(rtx, tiny_onnx, tmp_path, target, advice):
    with pytest.raises(DetrtError, match=advice):
        build_engine(tiny_onnx, tmp_path / "model.engine", target=target)
    assert not list(tmp_path.iterdir())


def test_under_builder_flags_box_arithmetic_is_pinned_and_the_trunk_is_free(rtx, tiny_onnx):
    """On a network from the real parser. RTX layers take no precision, so a wrapper records it."""
    trt, pinned = rtx.api, set()
    model, _ = load_model(tiny_onnx)
    half.mark_trunk(model)
    model = lowering.to_standard_operators(model)
    data = model.SerializeToString()
    builder = trt.Builder(rtx.logger)
    network = rtx.create_network(builder, "fp16")
    parser = trt.OnnxParser(network, rtx.logger)
    assert parser.parse(data)

    class Layer:
        def __init__(self, index):
            vars(self)["layer"] = network.get_layer(index)

        def __getattr__(self, name):
            return (lambda slot, kind: None) if name == "set_output_type" else getattr(self.layer, name)

        def __setattr__(self, name, value):
            assert (name, value) == ("precision", trt.float32)
            pinned.add(self.layer.name)

    pin_outside_trunk(
        trt, type("Network", (), {"num_layers": network.num_layers, "get_layer": Layer}), half.trunk_tensors(model)
    )
    layers = [network.get_layer(index) for index in range(network.num_layers)]

    def names(*kinds):
        found = {x.name for x in layers if x.type.name in kinds and x.get_output(0).dtype == trt.float32}
        assert found
        return found

    assert {
        x.name for x in layers if x.type.name == "ELEMENTWISE" and x.get_input(0).dtype == trt.float32
    } - pinned == {x.name for x in layers if x.type.name == "ELEMENTWISE" and half.TRUNK_MARK in x.name}
    assert not pinned & names("CONVOLUTION", "RESIZE")
    assert names("TOPK", "UNARY", "SELECT", "SOFTMAX") <= pinned
    assert len(names("GATHER") - pinned) == 1  # of RoIAlign's features


def test_a_damaged_or_foreign_sidecar_is_named(rtx, tiny_onnx, tmp_path):
    engine, file = tmp_path / "a.engine", tmp_path / "a.engine.json"
    sidecar = build_engine(tiny_onnx, engine, target="sm86")
    text = file.read_text()
    for content, message in (
        (text[:200], "a.engine.json is damaged"),
        ("[]", "a.engine.json is damaged"),
        (text.replace('"format_version": 2', '"format_version": 3', 1), "Upgrade detrt"),
        (text.replace(sidecar.sha256, "0"), "belongs to another engine"),
    ):
        file.write_text(content)
        with pytest.raises(DetrtError, match=message):
            Sidecar.load(engine)
    file.unlink()
    with pytest.raises(DetrtError, match=r"a\.engine\.json is missing"):
        Sidecar.load(engine)

    from tests.doubles.host_driver import HostDriver

    device = HostDriver().device
    sidecar.require_match(engine, rtx, device)
    for changed, message in (
        (
            replace(sidecar, capability=89),
            "for sm_89, but this machine has .* sm_86. Rebuild it: detrt build .*tiny.onnx",
        ),
        (replace(sidecar, version="1.0"), "built with TensorRT-RTX 1.0 "),
        (replace(sidecar, plugins={"DetrtBatchedNMS": "9"}), "version 9 of the plugin DetrtBatchedNMS"),
    ):
        with pytest.raises(DetrtError, match=message):
            changed.require_match(engine, rtx, device)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_self_tests_model_builds(rtx, squares, tmp_path, precision):
    calib = {"calib": squares.with_name("scenes"), "int8_share": 1} if precision == "int8" else {}
    sidecar = build_engine(squares, tmp_path / "a.engine", precision=precision, target="sm86", **calib)
    assert (sidecar.precision, (tmp_path / "a.engine").read_bytes()[1:4]) == (precision, b"trt")
