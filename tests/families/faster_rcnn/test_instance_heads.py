"""Mask and Keypoint R-CNN give the boxes of the real model. Other libraries' Faster R-CNNs are refused."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection import KeypointRCNN, MaskRCNN
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import MultiScaleRoIAlign

from detrt import DetrtError, export_onnx, finetune
from detrt.core.files import SAMPLE_PHOTO
from detrt.families.faster_rcnn.loaded import settle_ties
from detrt.families.loading import load_detector
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.video.sources import read_image
from tests.support import oracles, shapes, zoo
from tests.support.preprocessing import write_coco

FRAMES = [shapes.scene(seed)[0] for seed in range(5000, 5003)]


def with_head(model, kind, classes=4):
    """A copy of a tiny Faster R-CNN as torchvision's "mask" or "keypoint" model."""
    model = copy.deepcopy(model)
    heads = model.roi_heads
    setattr(heads, f"{kind}_roi_pool", MultiScaleRoIAlign(["0", "1", "2"], 4, 2))
    if kind == "mask":
        model.__class__ = MaskRCNN
        heads.mask_head, heads.mask_predictor = MaskRCNNHeads(16, [8], 1), MaskRCNNPredictor(8, 8, classes)
    else:
        model.__class__ = KeypointRCNN
        heads.keypoint_head, heads.keypoint_predictor = KeypointRCNNHeads(16, [8]), KeypointRCNNPredictor(8, 3)
    return model.eval()


def mask_rcnn():
    """A factory, whose mask head is for COCO's classes."""
    return with_head(shapes.untrained(), "mask", classes=91)


def assert_has_the_boxes_of(model, loaded):
    expected = [oracles.torchvision_detections(model, frame) for frame in FRAMES]
    found = [loaded.reference(frame, (160, 128), (160, 128)) for frame in FRAMES]
    oracles.assert_same_detections(expected, found, 30, at_least=8)


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_a_live_model_exports_its_boxes_and_keeps_its_head(tiny_model, scenes, tmp_path, caplog, kind):
    model = with_head(tiny_model, kind)
    assert export_onnx(model, tmp_path / "a.onnx", size=(160, 128), check=scenes).checked
    assert caplog.text.count(f"is a {kind.title()} R-CNN. detrt takes its boxes, and leaves out its {kind}s.") == 1
    expected = [oracles.torchvision_detections(model, frame) for frame in FRAMES]
    oracles.assert_same_detections(expected, detect_each(CpuBackend(tmp_path / "a.onnx"), FRAMES), 30, at_least=8)
    assert f"{kind}s" in model([shapes.as_tensor(FRAMES[0])])[0]


def test_a_pickled_model_and_a_factorys_give_their_boxes(tiny_model, tmp_path, caplog):
    model = with_head(tiny_model, "mask")
    torch.save(model, tmp_path / "whole.pth")
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    for loaded in (
        load_detector(tmp_path / "whole.pth", allow_pickle=True),
        load_detector(f"{__name__}:mask_rcnn", tmp_path / "weights.pth"),
        load_detector(with_head(shapes.untrained(), "mask"), tmp_path / "weights.pth"),
    ):
        loaded.require_same_as_live(FRAMES)
        assert_has_the_boxes_of(model, loaded)
    assert caplog.text.count("leaves out its masks") == 3


@pytest.mark.parametrize("name", ["maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2", "keypointrcnn_resnet50_fpn"])
def test_torchvisions_own_load_from_a_checkpoint(tmp_path, caplog, name):
    torch.manual_seed(0)
    options = {"min_size": 96, "max_size": 96, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 3}
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=2, **options)
    if name == "maskrcnn_resnet50_fpn":  # as the tutorial replaces it
        model.roi_heads.mask_predictor = MaskRCNNPredictor(256, 256, 2)
    zoo.enliven(model).roi_heads.box_predictor.cls_score.bias.data[0] -= 4
    settle_ties(model)
    torch.save(model.state_dict(), tmp_path / "a.pth")

    loaded = load_detector(name, tmp_path / "a.pth", short_side=96, proposals=20, detections=3)
    assert "a.pth is a " in caplog.text
    assert "detrt takes its boxes" in caplog.text
    frame = resize(read_image(SAMPLE_PHOTO), (96, 96), False)
    found = loaded.reference(frame, (96, 96), (96, 96))
    oracles.assert_same_detections([oracles.torchvision_detections(model, frame)], [found], 100, at_least=3)


class RescoringHeads(RoIHeads):
    """Scores depend on the masks, as in Mask Scoring R-CNN."""

    needs_masks = False

    def forward(self, *inputs):
        frames, losses = super().forward(*inputs)
        for found in frames:
            if self.needs_masks or "masks" in found:
                found["scores"] = found["scores"] * found["masks"].flatten(1).mean(1)
        return frames, losses


@pytest.mark.parametrize("needs_masks", [False, True])
def test_boxes_that_depend_on_the_masks_are_refused(tiny_model, scenes, tmp_path, needs_masks):
    model = with_head(tiny_model, "mask")
    model.roi_heads.__class__ = RescoringHeads
    model.roi_heads.needs_masks = needs_masks
    with pytest.raises(DetrtError, match="The MaskRCNN has steps of its own"):
        export_onnx(model, tmp_path / "a.onnx", check=scenes)


def test_fine_tuning_trains_the_boxes_and_saves_no_masks(tiny_model, tmp_path, caplog):
    data = write_coco(tmp_path, [shapes.scene(8000 + seed) for seed in range(6)])
    finetune(with_head(tiny_model, "mask"), data, tmp_path / "a.pth", epochs=1, device="cpu")
    assert "leaves out its masks" in caplog.text
    state = torch.load(tmp_path / "a.pth")["model"]
    assert state.keys() == tiny_model.state_dict().keys()
    name = "roi_heads.box_head.fc6.weight"
    assert not state[name].equal(tiny_model.state_dict()[name])
    assert load_detector(f"{__name__}:mask_rcnn", tmp_path / "a.pth").model.state_dict()[name].equal(state[name])


@pytest.mark.parametrize(
    ("tensors", "title"),
    [
        (["proposal_generator.rpn_head.conv", "roi_heads.box_head.fc1", "roi_heads.mask_head.deconv"], "Detectron2"),
        (["rpn_head.rpn_conv", "roi_head.bbox_head.fc_cls"], "MMDetection"),
        (["rpn.head.conv", "roi_heads.box.predictor.cls_score"], "maskrcnn-benchmark"),
        (["RCNN_base.0", "RCNN_rpn.RPN_Conv"], "another library's Faster R-CNN"),
        (["extractor.0", "rpn.score", "head.cls_loc"], "another library's Faster R-CNN"),
    ],
)
def test_other_libraries_models_are_refused_in_favour_of_torchvisions(tmp_path, tensors, title):
    model = nn.Module()
    for name in tensors:
        parent = model
        for part in name.split("."):
            parent = parent._modules.setdefault(part, nn.Module())
        parent.weight = nn.Parameter(torch.zeros(1))
    torch.save({"model": model.state_dict()}, tmp_path / "a.pth")
    for given in model, tmp_path / "a.pth":
        with pytest.raises(DetrtError, match=rf"{title}.*does not support.*Faster R-CNN \(torchvision's\)"):
            load_detector(given)
