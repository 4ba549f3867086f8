"""What `inspect` finds in a DETR, against transformers' own tensors."""

import cv2
import numpy as np
import torch
import transformers
from torchvision.ops import box_iou

from detrt import export_onnx, inspect
from detrt.families.detr.views import DetrViews
from detrt.families.loading import load_detector
from detrt.graph.model import load_model
from detrt.inspection import views
from detrt.inspection.anatomy import Anatomy
from tests.support import panoptic
from tests.support.checkpoints import small_detr


def test_a_query_that_nms_removes_is_told_from_a_miss(scenes, tmp_path):
    backbone = transformers.ResNetConfig(depths=[1] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
    model, frame = small_detr(backbone_config=backbone), cv2.imread(str(image := scenes / "0.png"))
    model.model.query_position_embeddings.weight.data.normal_(std=30)  # so that the queries differ
    last = model.bbox_predictor.layers[-1]  # boxes of one centre and many sizes
    last.weight.data *= torch.tensor([[0], [0], [-20], [-20]])
    last.bias.data.zero_()
    export_onnx(model, path := tmp_path / "a.onnx", size=(256, 160), short_side=160, decoder_layers=2, nms_iou=0.01)
    every, kept = (
        load_detector(model, decoder_layers=2, nms_iou=iou).reference(frame, (240, 160), (256, 160)).xyxy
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
    findings = DetrViews(Anatomy(load_model(panoptic_onnx)[0])).follow(views.Question(frame, 0.5, (100, 70), None))
    assert findings.pictures.keys() == {"encoder-attention", "decoder-attention", "detections"}

    loaded = load_detector(panoptic_model.detr)
    loaded.original.set_attn_implementation("eager")
    loaded.original.config.output_attentions = True
    size = frame.shape[1::-1]
    outputs = loaded.run_original(loaded.pixels(frame, size, panoptic.CANVAS), size)
    best = outputs.logits[0].softmax(1)[:, :-1].amax(1).argsort(descending=True)
    expected = [outputs.encoder_attentions[-1][0, :, 2 * 10 + 3], *outputs.cross_attentions[-1][0, :, best].unbind(1)]
    assert len(drawn) >= 5
    for ours, theirs in zip(drawn, expected, strict=False):
        np.testing.assert_allclose(ours.ravel(), theirs.mean(0) / theirs.mean(0).max(), atol=2e-3)
