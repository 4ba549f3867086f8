import copy

import numpy as np
import onnx
import pytest

from detrt import Detector, DetrtError, export_onnx
from detrt.core.matching import RAW_FRAME, compare
from detrt.families.faster_rcnn import network
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from tests.support import oracles, shapes
from tests.support.references import scaled_frames_and_references


def test_the_tiny_model_has_learnt_every_class(tiny_model):
    found = [oracles.torchvision_detections(tiny_model, shapes.scene(3000 + seed)[0]) for seed in range(10)]
    assert {kind for one in found for kind in one.class_id[one.confidence > 0.7]} == {1, 2, 3}


@pytest.mark.parametrize("model", ["tiny_onnx", "tiny_batch_onnx"])
def test_same_pixels_give_torchvisions_detections(tiny_model, model, request):
    backend = CpuBackend(request.getfixturevalue(model))
    frames, expected = scaled_frames_and_references(tiny_model, backend.manifest, shapes.awkward_frames().values())
    found = detect_each(backend, frames)
    oracles.assert_same_detections(expected, found, 30, at_least=30)
    assert len(found[1]) == 0  # blank
    assert all((one.confidence[:-1] >= one.confidence[1:]).all() for one in found)


def test_raw_frames_give_torchvisions_detections(tiny_model, tiny_onnx):
    frames = [shapes.scene(4000 + seed, [(300, 200), (111, 74), (961, 641)][seed % 3])[0] for seed in range(30)]
    with Detector(tiny_onnx, conf=0.05, backend="cpu") as detect:
        agreement = compare([(oracles.torchvision_detections(tiny_model, f), detect(f)) for f in frames], RAW_FRAME)
    assert agreement.matched >= 0.95 * (agreement.matched + agreement.swapped + agreement.missed) > 40, str(agreement)


def test_an_unused_slot_is_empty_and_padding_is_ignored(tiny_batch_onnx):
    session = CpuBackend(tiny_batch_onnx)._session
    image = np.zeros((4, 192, 192, 3), np.uint8)
    image[1::2] = np.random.default_rng(0).integers(0, 256, (192, 192, 3))
    image[:2, :128, :160] = shapes.scene(1000)[0]
    outputs = session.run(None, {"image": image, "size": np.array([[160, 128]] * 2 + [[0, 0]] * 2, np.int32)})
    assert (outputs[3] > 0).tolist() == [True, True, False, False]
    for output in outputs:
        np.testing.assert_allclose(output[0], output[1], atol=1e-4)
        assert np.isfinite(output).all()


@pytest.mark.parametrize("model", ["tiny_onnx", "detr_onnx"])
def test_the_file_is_standard_fixed_and_private(model, request):
    path = request.getfixturevalue(model)
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    nodes = [*graph.graph.node, *(node for function in graph.functions for node in function.node)]
    assert not {node.op_type for node in nodes} & {"If", "NonZero"}
    assert {node.domain for node in nodes} <= {"", "detrt"}
    tensors = [value.type.tensor_type for value in (*graph.graph.input, *graph.graph.value_info, *graph.graph.output)]
    assert onnx.TensorProto.DOUBLE not in {t.elem_type for t in tensors} | {
        t.data_type for t in graph.graph.initializer
    }
    assert all(dim.dim_value > 0 for tensor in tensors for dim in tensor.shape.dim)
    assert (graph.ir_version, graph.opset_import[0].version) == (9, 19)
    assert [value.name for value in graph.graph.output] == ["boxes", "scores", "classes", "count"]
    assert b"site-packages" not in path.read_bytes()


def test_a_wrong_export_is_not_written(tiny_model, scenes, tmp_path, monkeypatch):
    right = network.xyxy_to_cxcywh
    monkeypatch.setattr(network, "xyxy_to_cxcywh", lambda boxes: right(boxes) + 0.5)
    path = tmp_path / "model.onnx"
    path.write_text("an earlier export")
    with pytest.raises(DetrtError, match="failed its check against PyTorch on the same pixels"):
        export_onnx(tiny_model, path, check=scenes)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["an earlier export"]


def test_no_detections_is_inconclusive_and_the_live_model_is_left_alone(tiny_model, tmp_path, caplog):
    model = copy.deepcopy(tiny_model).train()
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 1000
    manifest = export_onnx(model, tmp_path / "model.onnx")
    assert not manifest.checked
    assert manifest == CpuBackend(tmp_path / "model.onnx").manifest
    assert "check=IMAGES" in caplog.text
    assert model.training


def test_a_count_past_tensorrts_limit_is_refused(tiny_model, tmp_path):
    model = copy.deepcopy(tiny_model)
    model.rpn._pre_nms_top_n["testing"] = 4000
    with pytest.raises(DetrtError, match="rpn_pre_nms_top_n_test is 4000"):
        export_onnx(model, tmp_path / "model.onnx")
