import copy
import json
import resource
from dataclasses import replace
from types import SimpleNamespace

import cv2
import pytest
import torch
import transformers
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from detrt import DetrtError, finetune
from detrt.core.canvas import ResizeRule
from detrt.datasets.coco import Dataset
from detrt.export.saved import OWN_ARCHITECTURE_KEY
from detrt.families.identify import family_named
from detrt.families.loading import load_detector
from detrt.training import data, loop, run
from detrt.training.options import TrainingOptions
from detrt.training.saving import configuration_of, save
from tests.support import shapes
from tests.support.checkpoints import small_detr


def edited(labelled, path, change, images=80):
    content = json.loads(labelled.read_text())
    content["images"] = [
        {**it, "file_name": str(labelled.parent / it["file_name"])} for it in content["images"][:images]
    ]
    content["annotations"] = content["annotations"][: 4 * images]
    change(content)
    path.write_text(json.dumps(content))
    return path


def untidy(content):
    """New names, ids with gaps and a 0, an unused category, empty images, a crowd, and boxes with no area."""
    for box in content["annotations"]:
        box["category_id"] = {7: 0, 8: 40, 9: 900}[box["category_id"]]
    content["categories"] = [{"id": i, "name": name} for i, name in {900: "Äpfel", 0: "a", 40: "b", 5: "c"}.items()]
    empty = shapes.scene(0, (100, 150), count=0)[0]
    cv2.imwrite(name := content["images"][0]["file_name"].replace("00.png", "../empty.png"), empty)
    content["images"] += [{"id": number, "file_name": name} for number in range(3)]
    for bbox, crowd in ([0, 0, 150, 100], 1), ([9, 9, 0, 5], 0), ([900, 9, 5, 5], 0):
        content["annotations"].append({"image_id": "scene 1", "category_id": 40, "bbox": bbox, "iscrowd": crowd})


@pytest.fixture
def few(labelled, tmp_path):
    return edited(labelled, tmp_path / "few.json", untidy, images=7)


@pytest.fixture(scope="module")
def tiny_detr():
    return small_detr(
        backbone_config=transformers.ResNetConfig(depths=[1] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
    )


def test_a_faster_rcnn_learns_new_classes_from_untidy_data(tiny_model, labelled, tmp_path):
    before, path = copy.deepcopy(tiny_model.state_dict()), tmp_path / "new.pth"
    history = finetune(
        tiny_model, edited(labelled, tmp_path / "a.json", untidy), path, epochs=3, lr=1e-3, short_side=112
    )
    assert history[0]["ap50"] < 40 < 75 < history[-1]["ap50"]
    torch.testing.assert_close(tiny_model.state_dict(), before)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.json", "new.pth"]
    loaded = load_detector(shapes.untrained(), path)
    assert (loaded.labels, loaded.resize.short_side) == (["background", "a", "b", "Äpfel"], 112)
    with pytest.raises(DetrtError, match=r"module:function --weights new\.pth"):
        load_detector(path)


def test_classes_that_the_model_knows_keep_their_weights(tiny_model, labelled, tmp_path):
    """The data numbers them in the opposite order."""
    training, validation = data.hold_out(Dataset.load(labelled))
    assert (len(validation.images), training.images.keys() & validation.images.keys()) == (10, set())
    few, path = edited(labelled, tmp_path / "few.json", len, images=4), tmp_path / "a.pth"
    assert finetune(tiny_model, few, path, labels=shapes.LABELS, val=labelled, epochs=1)[0]["ap50"] > 75
    assert load_detector(shapes.untrained(), path).labels == ["background", "Triangle", "Disc", "Square"]


def test_a_rare_class_is_not_lost_to_validation(labelled):
    dataset = Dataset.load(labelled)
    rare, *others = data.hold_out(dataset)[1].images
    box = dataset.annotations[0] | {"image_id": rare, "category_id": 99}
    dataset = replace(dataset, categories=dataset.categories | {99: "rare"}, annotations=[*dataset.annotations, box])
    training, validation = data.hold_out(dataset)
    assert (data.class_names(training)[99], list(validation.images)) == ("rare", others)


def test_settings_given_to_finetune_reach_the_export(tiny_model, tiny_detr, tmp_path):
    path = tmp_path / "a.pth"
    loaded = load_detector(tiny_model, candidates=9, proposals=7, detections=5, nms_iou=0.2, score_threshold=0.3)
    save(path, loaded.model, saved := configuration_of(loaded))
    assert configuration_of(load_detector(shapes.untrained(), path)) == saved
    loaded = load_detector(tiny_detr, eps=1e-3)
    save(path, loaded.model, configuration_of(loaded))
    assert load_detector(path).model.backbone["bn1"].eps == 1e-3


def test_a_failed_write_names_its_cause_and_loses_nothing(tiny_model, tmp_path):
    (path := tmp_path / "a.pth").write_bytes(b"older")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises((DetrtError, OSError), match="File too large"):
            save(path, tiny_model, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


def test_a_resumed_detr_is_the_same_and_exports_with_no_flags(tiny_detr, few, tmp_path, monkeypatch):
    options = {
        "epochs": 2,
        "short_side": 32,
        "freeze_backbone": True,
        "seed": 7,
        "jitter": True,
        "std": (0.3, 0.3, 0.3),
    }
    history = finetune(tiny_detr, few, tmp_path / "whole.pth", **options)
    path, epoch = tmp_path / "cut.pth", loop.Loop.epoch

    def interrupted(self, number, seconds):
        if number == 2:
            raise KeyboardInterrupt
        return epoch(self, number, seconds)

    path.write_bytes(b"an older result")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "epoch", interrupted)
        finetune(tiny_detr, few, path, **options)
    assert path.read_bytes() == b"an older result"
    for more, message in ({}, "Add resume"), ({"resume": True, "seed": 8}, "seed was 7"):
        with pytest.raises(DetrtError, match=message):
            finetune(tiny_detr, few, path, **options | more)
    assert finetune(tiny_detr, few, path, resume=True, **options) == history

    whole, cut, start = (load_detector(each) for each in (tmp_path / "whole.pth", path, tiny_detr))
    torch.testing.assert_close(cut.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(cut.model.backbone.state_dict(), start.model.backbone.state_dict(), atol=0, rtol=0)
    assert not torch.equal(cut.model.encoder[0].fc1.weight, start.model.encoder[0].fc1.weight)
    assert (cut.labels, cut.resize, cut.assumed) == (["a", "b", "Äpfel"], ResizeRule("detr", 32, 53), {})
    assert cut.model.config == replace(start.model.config, std=options["std"])


@pytest.mark.parametrize("canonical_scale", [224, 100])
def test_a_faster_rcnns_settings_are_saved_or_it_is_marked_as_the_users_own(canonical_scale, tmp_path):
    model = FasterRCNN(
        resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[3, 4]),
        min_size=96,
        rpn_anchor_generator=AnchorGenerator(((10, 20), (30, 40), (50, 60)), ((0.4, 3.0),) * 3),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 3, 1, canonical_scale=canonical_scale),
        box_head=TwoMLPHead(256 * 9, 8),
        box_predictor=FastRCNNPredictor(8, 2),
        box_nms_thresh=0.4,
        bbox_reg_weights=(1, 2, 3, 4),
    )
    saved = configuration_of(load_detector(model))
    assert (OWN_ARCHITECTURE_KEY in saved) == (canonical_scale != 224)
    if canonical_scale == 224:
        save(tmp_path / "a.pth", model, saved)
        loaded = load_detector("fasterrcnn_resnet50_fpn", tmp_path / "a.pth")
        assert (configuration_of(loaded), loaded.assumed) == (saved, {})


def test_the_best_epoch_is_kept_and_its_weights_are_the_average(tiny_model, few, tmp_path, monkeypatch):
    validated = []
    scores = iter([90, 10, 50, 20] * 2)

    def detect(self, examples):
        validated.append(copy.deepcopy(self.learner.model.state_dict()))

    monkeypatch.setattr(loop.Loop, "detect", detect)
    monkeypatch.setattr(run, "Scored", lambda *_: SimpleNamespace(figures={"ap": next(scores), "ap50": 0}))
    for average in True, False:
        finetune(tiny_model, few, tmp_path / "a.pth", epochs=3, average=average)
        torch.testing.assert_close(torch.load(tmp_path / "a.pth")["model"], validated[-2], atol=0, rtol=0)
    name = "roi_heads.box_head.fc7.weight"
    assert not torch.equal(validated[2][name], validated[6][name])


def test_epochs_that_had_other_validation_images_are_not_compared(tiny_model, labelled, few, tmp_path, monkeypatch):
    scores = iter([0, 90])
    monkeypatch.setattr(run, "Scored", lambda *_: SimpleNamespace(figures={"ap": next(scores), "ap50": 0}))
    with pytest.raises(StopIteration):
        finetune(tiny_model, few, tmp_path / "a.pth", val=few, epochs=3)
    scores = iter([50, 20])
    other = edited(labelled, tmp_path / "other.json", untidy, images=9)
    history = finetune(tiny_model, few, tmp_path / "a.pth", val=other, epochs=3, resume=True)
    assert run.best_epoch(history)["epoch"] == 2


def test_a_time_limit_cuts_each_epoch_short(tiny_model, labelled, tmp_path, caplog):
    caplog.set_level("INFO")
    finetune(tiny_model, labelled, tmp_path / "a.pth", labels=shapes.LABELS, epochs=2, time_limit=1e-9, crop=64)
    assert "of 2 steps in all" in caplog.text


def test_a_detr_takes_no_crops(tiny_detr, few, tmp_path):
    with pytest.raises(DetrtError, match="whole frames only"):
        finetune(tiny_detr, few, tmp_path / "a.pth", crop=64)


@pytest.mark.parametrize("model", ["tiny_model", "tiny_detr"])
def test_mixed_precision_gives_nearly_the_same_loss(request, model, labelled):
    """The GPU's path, with PyTorch's autocast and loss scaling on the CPU."""
    losses = []
    for mixed in False, True:
        torch.manual_seed(0)
        loaded = load_detector(request.getfixturevalue(model), short_side=32)
        learner = family_named(loaded.family).learner.load()(loaded, list("abc"), {})
        examples = data.examples_of(Dataset.load(labelled), {7: 1, 8: 2})[:2]
        losses.append(loop.Loop(learner, examples, TrainingOptions(freeze_backbone=True), "cpu", mixed, {}).epoch(1))
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)


def test_divergence_is_reported_and_writes_nothing(tiny_model, few, tmp_path):
    model = copy.deepcopy(tiny_model)
    model.roi_heads.box_head.fc7.weight.data.fill_(1e38)
    with pytest.raises(DetrtError, match="diverged in epoch 1"):
        finetune(model, few, tmp_path / "a.pth")
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"epochs": 0}, "epochs is 0"),
        (None, {"lr": float("nan")}, "lr is nan"),
        (None, {"resume": True}, "Leave out resume"),
        (None, {"device": "tpu"}, "Choose cuda or cpu"),
        (None, {"path": "a.onnx"}, "name it a.pth"),
        (None, {"val_images": "."}, "Add that"),
        (lambda it: [box.update(iscrowd=1) for box in it["annotations"]], {}, "all 16 are marked iscrowd"),
        (lambda it: [box.update(iscrowd=1) for box in it["annotations"][4:]], {}, "too few images with objects"),
    ],
)
def test_bad_input(tiny_model, labelled, tmp_path, change, options, message):
    path = edited(labelled, tmp_path / "a.json", change or len, images=4)
    with pytest.raises(DetrtError, match=message):
        finetune(tiny_model, path, **{"path": tmp_path / "a.pth"} | options)


@pytest.mark.parametrize(
    ("name", "options", "mirrored"),
    [("bright", {}, True), ("turn_left", {}, False), ("turnRight", {}, False), ("Left hand", {"mirror": True}, True)],
)
def test_classes_with_a_side_are_not_mirrored(tiny_model, labelled, tmp_path, monkeypatch, name, options, mirrored):
    monkeypatch.setattr("detrt.training.run.train", lambda loop, *_: loop.plan)
    path = edited(labelled, tmp_path / "a.json", lambda content: content["categories"][0].update(name=name), images=4)
    assert finetune(tiny_model, path, tmp_path / "a.pth", labels=list("xyz"), **options).mirror == mirrored
