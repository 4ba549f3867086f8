"""Each operator alone, as the exported file defines it and as the plugin-free lowering does."""

import subprocess
import sys
from dataclasses import asdict

import numpy as np
import onnx
import pytest
from onnx import helper

from detrt import Detector
from detrt.core.errors import DetrtError
from detrt.core.operators import DOMAIN, IR_VERSION, OPSET, BatchedNMS
from detrt.graph.functions import attach_functions
from detrt.graph.lowering import to_standard_operators
from detrt.graph.model import load_model
from detrt.graph.plugin_free.nms import NMS_PASSES
from detrt.runtime.cpu.session import open_session
from tests.doubles.machine import ROOT
from tests.support import oracles, shapes

forms = pytest.mark.parametrize("lowered", [False, True], ids=["function", "plugin-free"])


def run_alone(op, inputs, like, lowered, max_gathered=1 << 25):
    def values(prefix, arrays):
        kinds = [helper.np_dtype_to_tensor_dtype(array.dtype) for array in arrays]
        return [helper.make_tensor_value_info(f"{prefix}{i}", kinds[i], a.shape) for i, a in enumerate(arrays)]

    sides = values("in", inputs), values("out", like)
    names = [[value.name for value in side] for side in sides]
    node = helper.make_node(type(op).__name__, *names, domain=DOMAIN, **asdict(op))
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)]
    model = helper.make_model(helper.make_graph([node], "alone", *sides), ir_version=IR_VERSION, opset_imports=opsets)
    attach_functions(model)
    model = to_standard_operators(model, max_gathered) if lowered else model
    onnx.checker.check_model(model, full_check=True)
    return open_session(model.SerializeToString()).run(None, dict(zip(names[0], inputs, strict=True)))


@forms
@pytest.mark.parametrize("case", oracles.NMS_CASES)
def test_nms(case, lowered):
    op, shape = oracles.NMS_CASES[case]
    inputs = oracles.clustered_boxes(np.random.default_rng(0), shape)
    expected = oracles.nms(op, *inputs)
    np.testing.assert_equal(run_alone(op, inputs, expected, lowered), expected)


def chain(length, candidates=600):
    """Each of the first boxes overlaps only its neighbours, so every pass settles just one more."""
    left = np.cumsum(np.where(np.arange(candidates) < length, 2, 20)).astype(np.float32)
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], 1)
    return boxes[None], np.linspace(1, 0.1, candidates, dtype=np.float32)[None]


def test_a_frame_that_needs_more_passes_is_marked_and_any_other_is_exact():
    op, lengths = BatchedNMS(0.6, 0.0, 600), range(NMS_PASSES - 2, NMS_PASSES + 4)
    inputs = [np.stack(each) for each in zip(*map(chain, lengths), strict=True)]
    expected = oracles.nms(op, *inputs)
    boxes, _, _, counts = run_alone(op, inputs, expected, lowered=True)
    assert (counts >= 0).tolist() == [length <= NMS_PASSES for length in lengths]
    np.testing.assert_equal(boxes[counts >= 0], expected[0][counts >= 0])
    assert (-1 - counts >= expected[3])[counts < 0].all()  # it errs by keeping too many


def test_a_marked_frame_reaches_the_user_as_not_exact(tiny_onnx, tmp_path, monkeypatch, caplog):
    frame = shapes.awkward_frames()["crowded"]
    for passes, exact in (NMS_PASSES, True), (2, False):
        monkeypatch.setattr("detrt.graph.plugin_free.nms.NMS_PASSES", passes)
        onnx.save(to_standard_operators(load_model(tiny_onnx)[0]), tmp_path / "a.onnx")
        found = Detector(tmp_path / "a.onnx", backend="cpu")(frame)
        assert (len(found) > 3, found.exact, "more passes of NMS" in caplog.text) == (True, exact, not exact)


@forms
@pytest.mark.parametrize("kind", oracles.POOLERS)
@pytest.mark.parametrize("max_gathered", [90_000, 1 << 25], ids=["in chunks", "whole"])
def test_roi_align(kind, lowered, max_gathered):
    op, boxes, features, expected = oracles.roi_align_case(kind)
    if lowered and kind in ("adaptive", "max"):
        with pytest.raises(DetrtError, match="exists only as a plugin"):
            run_alone(op, [boxes, *features], [expected], lowered)
        return
    (found,) = run_alone(op, [boxes, *features], [expected], lowered, max_gathered)
    np.testing.assert_allclose(found, expected, atol=5e-5)


def full_size_nms():
    """Prints the megabytes that the plugin-free NMS adds, for 91 classes and for five levels, at batch 8."""
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for op, shape in (BatchedNMS(0.5, 0.9, 100), (8, 90, 1000)), (BatchedNMS(0.7, -1.0, 1000), (8, 5, 1000)):
        inputs = oracles.clustered_boxes(np.random.default_rng(0), shape)
        expected = oracles.nms(op, *inputs)
        np.testing.assert_equal(run_alone(op, inputs, expected, lowered=True), expected)
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)


def test_plugin_free_nms_at_full_size_is_exact_in_bounded_memory():
    script = f"from {__name__} import full_size_nms; full_size_nms()"
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) < 1500
