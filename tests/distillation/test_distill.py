import json
import shutil

import cv2
import numpy as np
import pytest
import timm
import torch

import detrt
from detrt import DetrtError, distill
from detrt.api.models.students import require_replaceable
from detrt.core.manifest import Distilled
from detrt.distillation import int8, schooling, teacher
from detrt.distillation.workshop import Workshop
from detrt.evaluation.latency import PairedTiming
from detrt.export.saved import FOOTAGE_KEY
from detrt.families.faster_rcnn import mobilenet
from detrt.families.loading import load_detector
from detrt.graph.model import load_model
from detrt.runtime.cpu.backend import CpuBackend
from detrt.training import loop
from tests.support import shapes

QUICKLY = {"steps": 4, "frames": 96, "int8": False, "target": "cpu", "device": "cpu", "labels": shapes.LABELS}


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    return shapes.video(tmp_path_factory.mktemp("footage") / "yard.mp4")


def test_the_default_student_learns_a_video_and_exports_with_no_flags(detrt, tiny_onnx, yard, labelled, tmp_path):
    options = "--classes", "square,disc", "--steps", 100, "--max-drop", 30, "--no-int8", "--json", "a.json"
    text = detrt("distill", tiny_onnx, "--data", yard, "-o", "a.onnx", *options).stdout
    assert "were not tested" in text and "detrt eval a.onnx --against" in text
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.json", "a.onnx", "a.pth"]
    result = json.loads((tmp_path / "a.json").read_text())
    assert (list(result["classes"]), result["precision"]) == (["square", "disc"], "fp32")
    assert result["teacher_ms"] > 0 < result["student_ms"]

    manifest = load_model(tmp_path / "a.onnx")[1]
    assert (manifest.checked, manifest.assumed, manifest.canvas) == (True, {}, (192, 128))
    assert manifest.distilled == Distilled(tiny_onnx.name, ("yard.mp4",))
    assert manifest.to_dict()["format_version"] == 3
    assert load_detector(tmp_path / "a.pth").manifest(manifest.canvas, 1, 100).distilled == manifest.distilled

    require_replaceable(tmp_path / "a.pth")

    detrt("eval", "a.onnx", "--data", labelled, "--json", "true.json")
    assert json.loads((tmp_path / "true.json").read_text())["ap50"] > 70


def test_any_other_model_is_still_written_as_manifest_2(tiny_onnx):
    stored = load_model(tiny_onnx)[1].to_dict()
    assert stored["format_version"] == 2 and "distilled" not in stored


def test_the_backbone_is_timms_on_the_frame_that_its_gates_were_folded_on():
    pixels = shapes.as_tensor(shapes.scene(0)[0])[None]
    theirs = timm.create_model(mobilenet.IMAGENET_WEIGHTS.partition("/")[2]).eval()
    theirs.load_state_dict(mobilenet.imagenet_state())
    with torch.no_grad():
        expected = theirs.blocks[:6](theirs.bn1(theirs.conv_stem(pixels)))
        torch.testing.assert_close(mobilenet.pretrained(32, [pixels])(pixels), expected, atol=1e-3, rtol=1e-3)


def test_a_run_is_stopped_refused_and_resumed_with_no_work_done_twice(
    tiny_model, tiny_onnx, yard, tmp_path, monkeypatch
):
    """The student is the user's own architecture, of which one class is never found."""
    path = tmp_path / "a.onnx"
    video = shutil.copy(yard, tmp_path)
    before = {name: tensor.clone() for name, tensor in tiny_model.state_dict().items()}
    options = QUICKLY | {"student": tiny_model, "short_side": 64, "frames": 128}
    epochs = []
    epoch = loop.Loop.epoch

    def interrupted(self, number, seconds):
        epochs.append(number)
        if epochs == [1, 2]:
            raise KeyboardInterrupt
        return epoch(self, number, seconds)

    monkeypatch.setattr(loop.Loop, "epoch", interrupted)
    finds = schooling._finds
    monkeypatch.setattr(schooling, "_finds", lambda loop, class_id: class_id != 2 and finds(loop, class_id))
    with pytest.raises(KeyboardInterrupt):
        distill(tiny_onnx, video, path, **options)
    for more, message in ({}, "Add resume"), ({"resume": True, "steps": 5}, "steps was 4"):
        with pytest.raises(DetrtError, match=message):
            distill(tiny_onnx, video, path, **options | more)

    (tmp_path / "yard.mp4").unlink()  # as a camera's frames would be gone
    monkeypatch.delattr(teacher.Teacher, "label")
    with pytest.raises(DetrtError, match="loses too much, so nothing was written"):
        distill(tiny_onnx, video, path, resume=True, max_drop=0.01, **options)
    assert [file.name for file in tmp_path.iterdir()] == ["a.partial"]
    result = distill(tiny_onnx, video, path, resume=True, max_drop=90, **options)

    assert epochs == [1, 2, 2, 3, 4]
    assert (list(result["left_out"]), result["verdict"]) == (["disc"], "passed")
    assert any("did not learn to find them: disc" in line for line in result["summary"])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.onnx", "a.pth"]
    torch.testing.assert_close(tiny_model.state_dict(), before)
    with detrt.Detector(path, backend="cpu") as detect:
        assert detect.labels == ("background", "square", "triangle")


def test_a_class_that_was_asked_for_must_be_learnt_and_other_options_may_follow(
    tiny_model, tiny_onnx, yard, tmp_path, monkeypatch
):
    path = tmp_path / "a.onnx"
    options = QUICKLY | {"student": tiny_model, "short_side": 64, "frames": 128, "max_drop": 90}
    monkeypatch.setattr(schooling, "_finds", lambda loop, class_id: loop.learner.loaded.labels[class_id] != "disc")
    monkeypatch.setattr("detrt.distillation.judging.require_detections", lambda *_: None)  # the clip is short
    with pytest.raises(DetrtError, match="did not learn to find disc, so nothing was written"):
        distill(tiny_onnx, yard, path, classes=["square", "disc"], **options)
    assert list(distill(tiny_onnx, yard, path, classes=["square"], resume=True, **options)["classes"]) == ["square"]


def test_a_cameras_frames_outlive_an_error(tmp_path):
    def fail(resume, conf):
        workshop = Workshop(tmp_path / "a.onnx")
        with pytest.raises(DetrtError, match="nothing to learn"), workshop.opened({"--conf": conf}, resume):
            assert (workshop.noted("looks"), bool(workshop.noted("shots"))) == (None, resume)
            workshop.note(shots=[[("0.jpg", (8, 8))]], watched=True, looks=[{}, {}])
            workshop.discard()
            raise DetrtError("nothing to learn")

    fail(False, "1")
    fail(True, "0.9")


def test_a_students_fine_tuned_checkpoint_is_not_replaced(tmp_path):
    torch.save({"config": {FOOTAGE_KEY: ["yard.mp4"]}}, tmp_path / "mine.pth")
    with pytest.raises(DetrtError, match="is no student's"):
        require_replaceable(tmp_path / "mine.pth")


@pytest.mark.parametrize("mirror", [True, False])
def test_a_second_look_finds_the_same_boxes_and_labels_are_cached(tiny_onnx, tmp_path, monkeypatch, mirror):
    shots = [teacher.Shot(tmp_path / f"{seed}.png", (192, 128)) for seed in range(3)]
    for seed, shot in enumerate(shots):
        cv2.imwrite(str(shot.path), shapes.scene(seed, shot.size, count=1)[0])
    roles = teacher.Roles(shots[:1], shots[1:2], shots[2:])
    backend = CpuBackend(tiny_onnx)
    labeller = teacher.Teacher(backend, "tiny", np.ones(4, bool), mirror)
    looks = labeller.label(roles, 1e9)
    for shot in shots:
        np.testing.assert_allclose(looks.second[shot].xyxy[0], looks.first[shot].xyxy[0], atol=10)
        assert not np.array_equal(looks.second[shot].xyxy[0], looks.first[shot].xyxy[0])
    backend.close()
    assert labeller.label(roles, 0).second.keys() == {shots[2]}  # with no time, only what the verdict needs


@pytest.mark.parametrize(
    ("gain", "accurate", "reason"), [(1.0, True, "ran at 1.00 times"), (2, False, "lost"), (2, True, "is in INT8")]
)
def test_int8_is_taken_only_if_it_is_faster_and_accurate(tiny_onnx, scenes, tmp_path, gain, accurate, reason):
    class Told:
        def time(self, variant):
            return PairedTiming(gain, 1.0)

    model = tmp_path / "a.onnx"
    shutil.copy(tiny_onnx, model)
    path, sentence = int8.int8_form(model, sorted(scenes.iterdir()), "cpu", Told(), lambda path: accurate)
    assert reason in sentence
    assert bool(path and load_model(path)[1].quantization) == (gain > 1 and accurate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a.pth"}, "must end in .onnx"),
        ({"path": "mine.onnx"}, r"would replace mine\.pth, which is no student's"),
        ({"path": "other.onnx"}, r"other\.partial is in the way"),
        ({"teacher": "mine.pth"}, "Export this first"),
        ({"teacher": "none.onnx"}, "does not exist"),
        ({"data": "none.mp4"}, "does not exist"),
        ({"data": "instances.json"}, "use detrt finetune"),
        ({"data": 0}, "never ends"),
        ({"classes": ["sqare"]}, "Did you mean 'square'"),
        ({"conf": 1}, "finds nothing to learn"),
        ({"frames": 32}, "are to judge the result"),
        ({"frames": 8}, "frames is 8"),
        ({"resume": True}, "Leave out resume"),
        ({"proposals": 9}, "Add student=MODEL"),
        ({"student": "none.pth"}, "does not exist"),
    ],
)
def test_bad_input_leaves_nothing_behind(tiny_onnx, yard, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.pth").write_bytes(b"precious")
    (tmp_path / "other.partial").mkdir()
    with pytest.raises(DetrtError, match=message):
        distill(**{"teacher": tiny_onnx, "data": yard, "path": "a.onnx"} | options)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["mine.pth", "other.partial"]
