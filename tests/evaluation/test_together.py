import numpy as np
import pytest

from detrt import DetrtError, calibrate
from detrt.core.files import SAMPLE_PHOTO
from detrt.evaluation.together import detect_together
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu import session
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image


def test_a_panoptic_model_keeps_its_segments(panoptic_onnx):
    frames = [read_image(SAMPLE_PHOTO)]
    ((found,),) = detect_together([load_model(panoptic_onnx)[0]], [frames])
    (expected,) = detect_each(CpuBackend(panoptic_onnx), frames)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-4)
    np.testing.assert_array_equal(found.segments.id, expected.segments.id)


def test_int8_variants_share_their_weights_on_a_cpu_without_vnni(tiny_onnx, labelled, tmp_path, monkeypatch):
    calibrate(tiny_onnx, labelled.parent, tmp_path / "a.onnx", target="cpu")
    frames = [read_image(labelled.with_name("01.png"))]
    (expected,) = detect_each(CpuBackend(tmp_path / "a.onnx"), frames)
    monkeypatch.setattr(session, "_saturates", lambda: True)
    variants = detect_together([load_model(tmp_path / "a.onnx")[0] for _ in range(2)], [frames])
    assert len(expected) > 3
    for (found,) in variants:
        np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-3)


def test_a_graph_that_onnx_runtime_refuses_is_a_plain_error(squares):
    model = load_model(squares)[0]
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    with pytest.raises(DetrtError, match=r"ONNX Runtime [\d.]+ cannot load the model .*Unheard"):
        detect_together([model], [[read_image(SAMPLE_PHOTO)]])
