"""What `inspect` finds in a graph, against the original models' own tensors."""

import cv2
import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_convert, box_iou

from detrt import DetrtError, export_onnx, inspect
from detrt.api.export import load_family
from detrt.datasets.coco import Dataset
from detrt.graph.model import load_model
from detrt.inspection import views
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.anchors import levels_of
from detrt.inspection.attention import follow_detr
from tests.support import panoptic, shapes
from tests.support.checkpoints import small_detr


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


def test_a_query_that_nms_removes_is_told_from_a_miss(scenes, tmp_path):
    backbone = transformers.ResNetConfig(depths=[1] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
    model, frame = small_detr(backbone_config=backbone), cv2.imread(str(image := scenes / "0.png"))
    model.model.query_position_embeddings.weight.data.normal_(std=30)  # so that the queries differ
    last = model.bbox_predictor.layers[-1]  # boxes of one centre and many sizes
    last.weight.data *= torch.tensor([[0], [0], [-20], [-20]])
    last.bias.data.zero_()
    export_onnx(model, path := tmp_path / "a.onnx", size=(256, 160), short_side=160, decoder_layers=2, nms_iou=0.01)
    every, kept = (
        load_family(model, decoder_layers=2, nms_iou=iou).reference(frame, (240, 160), (256, 160)).xyxy
        for iou in (None, 0.01)
    )
    box = every[box_iou(torch.tensor(every), torch.tensor(kept)).amax(1).argmin()]
    _, queries, detections = inspect(path, image, output=tmp_path, box=box)["box"].values()
    assert " at IoU " in queries and detections.startswith("none covers it")


@torch.no_grad()
def test_the_attention_that_is_drawn_is_transformers(panoptic_model, panoptic_onnx, monkeypatch):
    frame, drawn, heat = panoptic.frames()[1], [], views.View.heat
    monkeypatch.setattr(
        views.View, "heat", lambda view, cells, stride: drawn.append(cells) or heat(view, cells, stride)
    )
    findings = follow_detr(Anatomy(load_model(panoptic_onnx)[0]), views.Question(frame, 0.5, (100, 70), None))
    assert findings.pictures.keys() == {"encoder-attention", "decoder-attention", "detections"}

    family = load_family(panoptic_model.detr)
    family.original.set_attn_implementation("eager")
    family.original.config.output_attentions = True
    size = frame.shape[1::-1]
    outputs = family.run_original(family.pixels(frame, size, panoptic.CANVAS), size)
    best = outputs.logits[0].softmax(1)[:, :-1].amax(1).argsort(descending=True)
    expected = [outputs.encoder_attentions[-1][0, :, 2 * 10 + 3], *outputs.cross_attentions[-1][0, :, best].unbind(1)]
    assert len(drawn) >= 5
    for ours, theirs in zip(drawn, expected, strict=False):
        np.testing.assert_allclose(ours.ravel(), theirs.mean(0) / theirs.mean(0).max(), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": (1, 2, 3)}, "Give X1,Y1,X2,Y2"),
        ({"box": (9, 9, 3, 3)}, "Give X1,Y1,X2,Y2"),
        ({"point": (500, 3)}, "within 240x160"),
        ({"point": (5, 3), "image": None}, "places in an image"),
        ({"output": __file__}, "is not a folder"),
        ({"conf": 50}, "between 0 and 1"),
    ],
)
def test_bad_input(tiny_onnx, scenes, tmp_path, options, message):
    with pytest.raises(DetrtError, match=message):
        inspect(tiny_onnx, **{"image": scenes / "0.png", "output": tmp_path} | options)
