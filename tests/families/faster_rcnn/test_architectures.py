"""Each architecture from a checkpoint alone: against the model that was saved, through plugins, and on RTX."""

from importlib.util import find_spec

import pytest
import torch
from torchvision.ops import MultiScaleRoIAlign

from detrt import DetrtError, build_engine, export_onnx
from detrt.core.files import SAMPLE_PHOTO
from detrt.export.ops import OpaqueOperators
from detrt.families.loading import load_detector
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.video.sources import read_image
from tests.doubles import bindings
from tests.support import oracles, shapes, zoo
from tests.support import peers as common
from tests.support.emulated import through_plugins
from tests.support.references import torchvision_reference

FLAGS = {
    "fasterrcnn_resnet50_fpn": {},
    "fasterrcnn_resnet50_fpn_v2": {},
    "fasterrcnn_mobilenet_v3_large_fpn": {},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"candidates": 150},
    "vgg16": {"anchor_sizes": [128, 256, 512]},
    "vgg16_max_pooling": {"anchor_sizes": [128, 256, 512], "roi_pooling": "max"},
    "mobilenet_v2": {"anchor_sizes": [16, 32, 64]},
}


def build_on_rtx(path):
    bindings.require(find_spec("tensorrt_rtx"), "TensorRT-RTX is not installed")
    assert build_engine(path, path.with_suffix(".engine"), target="sm86").precision == "fp16"


@pytest.mark.parametrize("name", FLAGS)
def test_faster_rcnn(name, tmp_path):
    model = zoo.torchvision_detector(name, classes=7) if name.startswith("faster") else zoo.classic_detector(name)
    model.rpn._post_nms_top_n["testing"] = 60
    torch.save(model.state_dict(), tmp_path / "a.pth")
    path = tmp_path / "a.onnx"
    manifest = export_onnx(tmp_path / "a.pth", path, short_side=224, long_side=256, proposals=60, **FLAGS[name])
    assert manifest.checked
    frames = [resize(read_image(SAMPLE_PHOTO), (240, 224), False)]
    expected = [torchvision_reference(model)(frames[0], manifest.canvas)]
    for found in detect_each(CpuBackend(path), frames), through_plugins(path, frames):
        oracles.assert_same_detections(expected, found, 100, at_least=10)
    if name == "vgg16_max_pooling":
        with pytest.raises(DetrtError, match="max RoI pooling"):
            build_on_rtx(path)
    else:
        build_on_rtx(path)


def test_detr_r101_dc5_live(tmp_path):
    """The check's reference is the live transformers model itself."""
    model = zoo.detr_variant(common.transformers_model()[0], deep=True, dilation=True)
    manifest = export_onnx(model, tmp_path / "a.onnx", short_side=208, long_side=240, detections=50)
    assert (manifest.checked, manifest.labels[1], manifest.max_detections) == (True, "person", 50)
    build_on_rtx(tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("name", "side", "count", "first"),
    [("vgg16", 800, 22_500, [-91, -45, 91, 45]), ("mobilenet_v2", 256, 576, [-11, -6, 11, 6])],
)
def test_known_anchors(name, side, count, first):
    anchors = load_detector(f"examples.classic:{name}").fixed_shape((side, side), OpaqueOperators()).propose.anchors
    centre, sides = anchors[0].split(2)
    assert (len(anchors), torch.cat([centre - sides / 2, centre + sides / 2]).tolist()) == (count, first)


def test_every_setting_is_read_from_a_live_model(tiny_model, scenes, tmp_path):
    model = shapes.untrained().eval()
    model.load_state_dict(tiny_model.state_dict())
    model.transform.image_mean, model.transform.image_std = [0.5, 0.45, 0.4], [0.25, 0.24, 0.22]
    model.transform.fixed_size = (160, 128)
    model.backbone.body["0"][1].eps = 0.02
    model.rpn.anchor_generator = type(model.rpn.anchor_generator)(((18,), (30,), (50,), (70,)), ((0.7, 1, 1.4),) * 4)
    model.rpn.nms_thresh, model.rpn.score_thresh, model.rpn.min_size = 0.6, 0.1, 12.0
    model.roi_heads.nms_thresh, model.roi_heads.score_thresh = 0.8, 0.1
    model.roi_heads.box_coder.weights = (8.0, 9.0, 4.0, 6.0)
    model.roi_heads.box_roi_pool = MultiScaleRoIAlign(["1", "2"], 5, -1, canonical_scale=40)
    export_onnx(torch.nn.DataParallel(model), tmp_path / "a.onnx", check=scenes)

    frames = [shapes.scene(seed, (160, 128))[0] for seed in range(6000, 6004)]
    expected = [oracles.torchvision_detections(model, frame) for frame in frames]
    for found in detect_each(CpuBackend(tmp_path / "a.onnx"), frames), through_plugins(tmp_path / "a.onnx", frames):
        oracles.assert_same_detections(expected, found, 30, at_least=20)
    tall = frames[0].repeat(3, 0)  # is stretched back to just that frame
    (found,) = detect_each(CpuBackend(tmp_path / "a.onnx"), [tall])
    oracles.assert_same_detections(expected[:1], [found.rescaled((160, 384), (160, 128))], 30)


def test_anchors_that_tie_over_padding_do_not_fail_the_check(tmp_path):
    model = zoo.classic_detector("vgg16")
    assert export_onnx(model, tmp_path / "a.onnx", size=(640, 192), short_side=96, candidates=100, proposals=50).checked
