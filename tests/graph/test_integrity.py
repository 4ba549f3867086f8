"""Damaged, mismatched and hostile files. tests/cli/test_damage.py gives some of them to each verb."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from detrt import Detector, DetrtError
from detrt.doctor.tiny_model import scene, tiny_model
from detrt.engines.sidecar import Sidecar
from detrt.graph.integrity import SEAL_KEY, sealed
from detrt.graph.model import load_model
from tests.support.damage import STORED, constant, external, with_entry


def branch(*nodes, weights=()):
    graph = helper.make_graph(nodes, "branch", [], [], weights)
    return helper.make_node("If", ["flag"], ["chosen"], then_branch=graph, else_branch=graph)


def sparse():
    return helper.make_sparse_tensor(external(), numpy_helper.from_array(np.arange(4)), [4])


def mistyped():
    node = constant(value=external())
    node.attribute[0].type = onnx.AttributeProto.INT
    return node


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.onnx"


def test_no_flipped_bit_and_no_cut_changes_a_sealed_models_result(path):
    whole, rng = sealed(tiny_model()), np.random.default_rng(0)
    for position in [*rng.integers(len(whole), size=150), *range(len(whole) - 40, len(whole))]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.integers(8)
        for data in flipped, whole[:position]:
            path.write_bytes(data)
            try:
                model = load_model(path)[0]
            except DetrtError as error:
                assert str(error).startswith(str(path))
            else:  # only the seal itself was hit
                assert position >= len(tiny_model().SerializeToString())
                assert (model.graph, model.functions) == (tiny_model().graph, tiny_model().functions)


def test_a_sealed_file_is_plain_onnx_and_may_be_edited(path):
    path.write_bytes(sealed(tiny_model()))
    onnx.checker.check_model(path)
    model = onnx.load(path)
    assert [entry.key for entry in model.metadata_props] == ["detrt", SEAL_KEY]
    model.metadata_props[0].value = model.metadata_props[0].value.replace("blue", "navy")
    onnx.save(model, path)
    assert load_model(path)[1].labels[0] == "navy"


@pytest.mark.parametrize(
    "hide",
    [
        lambda model: model.graph.initializer.append(external()),
        lambda model: model.graph.initializer.append(external("*/_ORT_MEM_ADDR_/*")),
        lambda model: model.graph.sparse_initializer.append(sparse()),
        lambda model: model.graph.node.append(constant(value=external())),
        lambda model: model.graph.node.append(constant(sparse_value=sparse())),
        lambda model: model.graph.node.append(mistyped()),
        lambda model: model.graph.node.append(branch(branch(weights=[external()]))),
        lambda model: model.functions[0].node.append(branch(constant(value=external()))),
        lambda model: model.functions[0].attribute_proto.append(helper.make_attribute("default", external())),
    ],
)
def test_a_model_can_name_no_file_however_deep_and_even_if_sealed(path, hide):
    hide(model := tiny_model())
    path.write_bytes(sealed(model))
    with pytest.raises(DetrtError, match="keeps weights in other files"):
        load_model(path)


@pytest.mark.parametrize(("op", "domain"), [("PyOp", "ai.onnx.contrib"), ("EPContext", "com.microsoft")])
def test_a_model_can_call_no_foreign_operator(path, op, domain):
    (model := tiny_model()).functions[0].node.append(branch(helper.make_node(op, [], ["out"], domain=domain)))
    path.write_bytes(sealed(model))
    with pytest.raises(DetrtError, match=f"'{op}' of '{domain}', which detrt does not run"):
        load_model(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"canvas": [96, 128]}, r"image has the shape \[1, 96, 128, 3\], not \[1, 128, 96, 3\]"),
        ({"batch": 2}, "does not match its manifest"),
        ({"max_detections": 100}, "scores has the shape"),
        ({"canvas": [10**9, 10**9]}, "canvas cannot be"),
        ({"batch": "1"}, "batch cannot be '1'"),
        ({"labels": []}, "labels cannot be"),
        ({"labels": [1, 2, 3]}, "labels cannot be"),
        ({"labels": ["blue"]}, "more classes than the 1 that it has labels for"),
        ({"resize": {"style": "detr", "short_side": 0, "long_side": 9, "stretch": None}}, "resize cannot be"),
        ({"score_threshold": None}, "is damaged"),
        ({"quantization": {"target": "npu", "method": "", "share": 1}}, "quantization cannot be"),
        ({"format_version": 99}, "Upgrade detrt"),
    ],
)
def test_a_manifest_that_is_not_the_graphs_is_refused(path, changes, message):
    onnx.save(with_entry(tiny_model(), **changes), path)
    with pytest.raises(DetrtError, match=message):
        Detector(path, backend="cpu")(scene(0)[0])


@pytest.mark.parametrize("junk", [None, -1, 1.5, "x", [], [[]], {}, {"a": None}])
def test_any_value_in_a_sidecar_is_refused_or_harmless(tmp_path, junk):
    engine, file = Path(shutil.copy(STORED / "model.engine", tmp_path)), tmp_path / "model.engine.json"
    whole, refused = json.loads((STORED / file.name).read_text()), set()
    for key, table in [*((key, whole) for key in whole), *((key, whole["manifest"]) for key in whole["manifest"])]:
        table[key], kept = junk, table[key]
        file.write_text(json.dumps(whole))
        table[key] = kept
        try:
            sidecar = Sidecar.load(engine)
        except DetrtError:
            refused.add(key)
        else:
            assert sidecar.rebuild_command(engine).startswith("detrt build")
            assert min(sidecar.manifest.resize.fitted((640, 480), sidecar.manifest.canvas)) > 0
    assert refused >= {"manifest", "precision", "library", "sha256", "canvas", "batch", "resize", "max_detections"}
