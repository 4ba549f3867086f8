"""Checkpoints as release 0.1.0 wrote them."""

import pickle

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from detrt import RoIMaxPool
from detrt.core.canvas import ResizeRule
from detrt.export.ops import OpaqueOperators
from detrt.families.loading import load_detector
from detrt.training.saving import configuration_of
from tests.support import shapes
from tests.support.checkpoints import small_detr

SHARED = {
    "detrt_labels": ["a", "b", "c"],
    "min_size": 96,
    "max_size": 160,
    "image_mean": (0.5, 0.5, 0.5),
    "image_std": (0.25, 0.25, 0.25),
    "bn_eps": 1e-3,
    "detrt_stretch": (160, 96),
}


def test_a_pickled_model_with_max_pooling(tmp_path):
    assert pickle.loads(b"cdetrt.export.pooling\nRoIMaxPool\n.") is RoIMaxPool
    backbone = nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    model = FasterRCNN(
        backbone,
        min_size=64,
        rpn_anchor_generator=AnchorGenerator(((32,),), ((1.0,),)),
        box_roi_pool=RoIMaxPool(2, stride=16),
        box_head=TwoMLPHead(16, 8),
        box_predictor=FastRCNNPredictor(8, 2),
    )
    torch.save(model, tmp_path / "a.pth")
    pooler = load_detector(tmp_path / "a.pth", allow_pickle=True).fixed_shape((64, 64), OpaqueOperators()).pool
    assert (pooler.max_pooling, pooler.scales) == (1, (1 / 16,))


def test_a_fine_tuned_detr(tmp_path):
    """The order counts too: a partial checkpoint holds a digest of its configuration."""
    own = {"auxiliary_loss": True, "detrt_box_format": "xywh", "nheads": 4, "decoder_attention_heads": 2}
    configuration = SHARED | own | {"dilation": False}
    torch.save({"model": load_detector(small_detr()).model.state_dict(), "config": configuration}, tmp_path / "a.pth")
    loaded = load_detector(tmp_path / "a.pth")
    assert (loaded.resize, loaded.assumed) == (ResizeRule("detr", 96, 160, (160, 96)), {})
    assert list(configuration_of(loaded).items()) == list(configuration.items())


def test_a_fine_tuned_faster_rcnn_of_the_users_own(tmp_path):
    limits = {
        "rpn_pre_nms_top_n_test": 9,
        "rpn_post_nms_top_n_test": 7,
        "box_score_thresh": 0.3,
        "box_nms_thresh": 0.2,
        "box_detections_per_img": 5,
        "detrt_own_architecture": True,
    }
    configuration = SHARED | limits | {"detrt_labels": ["background", "a", "b", "c"], "bn_eps": 1e-5}
    torch.save({"model": shapes.untrained().state_dict(), "config": configuration}, tmp_path / "a.pth")
    loaded = load_detector(shapes.untrained(), tmp_path / "a.pth")
    assert configuration.items() <= configuration_of(loaded).items()
