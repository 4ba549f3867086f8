"""A model of one channel gets each frame's luma, and finds what the real model finds in the grey frame."""

import copy

import cv2
import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.transforms.functional import rgb_to_grayscale

from detrt import DetrtError, export_onnx, finetune
from detrt.api.calibrate import calibrate
from detrt.core.files import SAMPLE_PHOTO
from detrt.families.faster_rcnn.loaded import settle_ties
from detrt.families.loading import load_detector
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.video.sources import read_image
from tests.support import oracles, shapes, zoo
from tests.support.checkpoints import Wrapper
from tests.support.preprocessing import search, write_coco

FRAMES = [shapes.scene(seed)[0] for seed in range(5000, 5004)]
MEAN, STD = 0.4, 0.1


def narrowed(model, stem):
    stem.in_channels = 1
    stem.weight = nn.Parameter(stem.weight.detach().sum(1, keepdim=True))
    model.transform.image_mean, model.transform.image_std = [MEAN], [STD]
    return model


def tiny_grey(model=None):
    """Also a factory."""
    model = copy.deepcopy(model) if model else shapes.untrained()
    return narrowed(model, model.backbone.body["0"][0])


def real_detections(model, frame):
    def on_luma(images):
        luma = cv2.cvtColor(images[0].permute(1, 2, 0).numpy(), cv2.COLOR_RGB2GRAY)
        return model([torch.from_numpy(luma)[None]])

    return oracles.torchvision_detections(on_luma, frame)


def assert_finds_the_same(model, loaded, frames=FRAMES):
    found = [loaded.reference(frame, frame.shape[1::-1], frame.shape[1::-1]) for frame in frames]
    oracles.assert_same_detections([real_detections(model, frame) for frame in frames], found, 100, at_least=5)


@pytest.fixture(scope="module")
def grey(tiny_model):
    model = tiny_grey(tiny_model)
    model.roi_heads.box_predictor.cls_score.bias.data[0] -= 6  # it knew the shapes by their colours
    return model


@pytest.fixture(scope="module")
def data(grey, tmp_path_factory):
    """Labelled by the model itself."""
    frames = [shapes.scene(8000 + seed)[0] for seed in range(12)]
    found = [real_detections(grey, frame) for frame in frames]
    examples = [(frame, each.xyxy[:3], each.class_id[:3]) for frame, each in zip(frames, found, strict=True)]
    return write_coco(tmp_path_factory.mktemp("grey"), examples)


def test_the_file_is_a_colour_models_graph_and_calibrates(grey, tiny_onnx, scenes, labelled, tmp_path):
    path = tmp_path / "a.onnx"
    manifest = export_onnx(grey, path, check=scenes)
    assert (manifest.checked, manifest.mean, manifest.std) == (True, (MEAN,) * 3, (STD,) * 3)
    assert set(manifest.assumed) == {"normalise", "pixel_range"}
    assert type(grey.backbone.body["0"][0]) is nn.Conv2d
    ours, colour = ([node.op_type for node in onnx.load(each).graph.node] for each in (path, tiny_onnx))
    assert ours == colour

    frames = [shapes.scene(seed, manifest.canvas)[0] for seed in range(4)]
    expected = [real_detections(grey, frame) for frame in frames]
    oracles.assert_same_detections(expected, detect_each(CpuBackend(path), frames), 30, at_least=5)
    calibrate(path, labelled.parent, tmp_path / "int8.onnx")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}


def test_a_checkpoint_takes_one_number_for_its_mean_and_deviation(tmp_path):
    torch.manual_seed(0)
    backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:6])
    backbone.out_channels = 128
    parts = {"box_head": TwoMLPHead(128 * 49, 16), "box_predictor": FastRCNNPredictor(16, 3)}
    anchors = AnchorGenerator(((32,),), ((0.5, 1.0, 2.0),))
    model = zoo.enliven(FasterRCNN(backbone, min_size=96, rpn_anchor_generator=anchors, **parts))
    settle_ties(narrowed(model, backbone[0]))
    frames = [resize(read_image(SAMPLE_PHOTO), (96, 96), False)]
    path = tmp_path / "a.pth"

    torch.save({"model": model.state_dict(), "config": {"image_mean": MEAN, "image_std": [STD]}}, path)
    assert_finds_the_same(model, load_detector(path, anchor_sizes=[32]), frames)
    torch.save(model.state_dict(), path)
    assert_finds_the_same(model, load_detector(path, anchor_sizes=[32], mean=[MEAN], std=[STD] * 3), frames)
    assert load_detector(path, anchor_sizes=[32]).assumed["mean"] == "0.449"
    with pytest.raises(DetrtError, match=r"mean is 0.1,0.2,0.3, but the model takes 1 channel.*Give one number"):
        load_detector(path, anchor_sizes=[32], mean=[0.1, 0.2, 0.3])
    with pytest.raises(DetrtError, match="--channel-order cannot be set"):
        load_detector(path, anchor_sizes=[32], channel_order="bgr")

    data = write_coco(tmp_path, [shapes.scene(seed, (96, 96)) for seed in range(6)])
    settings = {"anchor_sizes": [32], "short_side": 96, "mean": [MEAN], "std": [STD], "labels": ["x", "y"]}
    finetune(path, data, tmp_path / "b.pth", epochs=1, device="cpu", **settings)
    tuned = load_detector(tmp_path / "b.pth")
    assert (tuned.channels, tuned.mean, tuned.assumed) == (1, (MEAN,) * 3, {})

    torch.save(model.state_dict() | {"backbone.0.weight": torch.zeros(64, 4, 7, 7)}, path)
    with pytest.raises(DetrtError, match="takes images of 4 channels"):
        load_detector(path, anchor_sizes=[32])


def test_a_wrapper_may_make_frames_grey_itself_if_it_takes_their_luma(grey):
    loaded = load_detector(Wrapper(grey, lambda inner, images: inner([rgb_to_grayscale(each) for each in images])))
    assert (loaded.mean, loaded.std) == (pytest.approx((MEAN,) * 3, 1e-3), pytest.approx((STD,) * 3, 1e-3))
    with pytest.raises(DetrtError, match="has steps of its own"):
        load_detector(Wrapper(grey, lambda inner, images: inner([each[:1] for each in images])))


def test_a_model_that_cannot_run_or_be_given_luma_is_refused(grey):
    model = copy.deepcopy(grey)
    model.transform.image_mean = [MEAN] * 3
    with pytest.raises(DetrtError, match=r"takes 1 channel.*image_mean and an image_std of one number"):
        load_detector(model)
    model = copy.deepcopy(grey)
    model.backbone.body["0"].insert(0, nn.BatchNorm2d(1))
    with pytest.raises(DetrtError, match="does not begin with one plain convolution"):
        load_detector(model)


@pytest.mark.parametrize("flags", [{}, {"normalise": "none"}, {"pixel_range": 255}], ids=str)
def test_the_preprocessing_is_found(grey, data, flags):
    model = copy.deepcopy(grey)
    stem, norm, _ = model.backbone.body["0"]
    if "normalise" in flags:
        model.transform.image_mean, model.transform.image_std = [0.9], [0.01]
        norm.running_mean += stem.weight.detach().sum((1, 2, 3)) * MEAN / STD
        stem.weight.data /= STD
    elif flags:
        norm.running_mean += stem.weight.detach().sum((1, 2, 3)) * MEAN / STD * (1 - 1 / 255)
        stem.weight.data /= 255
    assert search(model, data) == flags


def test_fine_tuning_saves_a_model_of_one_channel(grey, data, tmp_path):
    finetune(grey, data, tmp_path / "a.pth", epochs=1, device="cpu")
    saved = torch.load(tmp_path / "a.pth")
    assert np.array([saved["config"]["image_mean"], saved["config"]["image_std"]]).tolist() == [[MEAN], [STD]]
    tuned = tiny_grey()
    tuned.roi_heads.box_predictor = FastRCNNPredictor(64, len(saved["config"]["detrt_labels"]))
    tuned.load_state_dict(saved["model"])
    assert not tuned.backbone.body["0"][0].weight.equal(grey.backbone.body["0"][0].weight)
    assert_finds_the_same(tuned.eval(), load_detector(f"{__name__}:tiny_grey", tmp_path / "a.pth"))
