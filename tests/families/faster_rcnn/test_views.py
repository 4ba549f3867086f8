"""What `inspect` finds in a Faster R-CNN, against torchvision's own tensors."""

import cv2
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_convert, box_iou

from detrt import inspect
from detrt.datasets.coco import Dataset
from detrt.families.faster_rcnn.anchors import levels_of
from detrt.graph.model import load_model
from detrt.inspection.anatomy import Anatomy
from tests.support import shapes


@pytest.fixture(scope="module")
@torch.no_grad()
def anchors(tiny_model):
    pixels = torch.zeros(1, 3, 128, 192)
    features = list(tiny_model.backbone(pixels).values())
    return tiny_model.rpn.anchor_generator(ImageList(pixels, [(128, 192)]), features)[0]


def test_multiply_adds_are_pytorchs_stage_by_stage(tiny_model, tiny_onnx, tiny_int8):
    with FlopCounterMode(display=False) as counter:
        pixels = torch.zeros(1, 3, 128, 192)
        tiny_model.rpn.head(list(tiny_model.backbone(pixels).values()))
    counts = {name: sum(each.values()) // 2 for name, each in counter.get_flop_counts().items()}
    expected = {"backbone": counts["BackboneWithFPN.body"], "pyramid": counts["BackboneWithFPN.fpn"]}
    expected |= {"proposals": counts["RPNHead"], "box head": 150 * 64 * (400 + 64 + 4 + 16)}
    for path in tiny_onnx, tiny_int8:
        result = inspect(path)
        assert {stage["stage"]: stage["multiply_adds"] for stage in result["stages"]} == expected
        share = sum(stage["int8"] for stage in result["stages"]) / sum(expected.values())
        assert share == pytest.approx((result["manifest"]["quantization"] or {"share": 0})["share"], abs=1e-3)
        assert len(result["plugins"]) == 2


def test_anchors_and_their_coverage_are_torchvisions(tiny_onnx, anchors, labelled):
    ours = np.concatenate([level.anchors.reshape(-1, 4) for level in levels_of(Anatomy(load_model(tiny_onnx)[0]))])
    torch.testing.assert_close(box_convert(torch.tensor(ours), "cxcywh", "xyxy"), anchors)
    boxes = torch.tensor([box["bbox"] for box in Dataset.load(labelled).annotations])  # at the model's scale
    best = box_iou(box_convert(boxes, "xywh", "xyxy"), anchors).amax(1).numpy()
    coverage = inspect(tiny_onnx, data=labelled)["coverage"]
    expected = {"boxes": 320, "median_iou": np.median(best)} | {
        f"over_{i}": (best >= i / 100).mean() for i in (70, 50, 30)
    }
    assert coverage["all"] == pytest.approx(expected, abs=0.004)
    assert sum(group["boxes"] for group in coverage["by_size"].values()) == sum(coverage["best_level"]) == 320


def test_a_box_is_followed_to_where_it_is_lost(tiny_batch_onnx, tiny_int8, tmp_path):
    frame, (box,), (kind,) = shapes.scene(11, (384, 256), count=1)
    cv2.imwrite(str(image := tmp_path / "a.png"), frame)
    for model in tiny_batch_onnx, tiny_int8:
        result = inspect(model, image, output=tmp_path / "out", box=box, conf=1)
        *_, before, after, head, final = result["box"].values()
        assert " cover it" in before and " cover it" in after
        assert head.startswith(shapes.LABELS[kind]) and "under --conf 1" in final
    assert len(list((tmp_path / "out").iterdir())) == len(result["pictures"]) == 5
    nothing = inspect(tiny_batch_onnx, image, output=tmp_path / "out", box=(0, 0, 4, 4))["box"]
    assert all(outcome.startswith("none") for outcome in list(nothing.values())[1:])
