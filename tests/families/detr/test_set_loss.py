"""The loss that the loop descends, against transformers' on the same batch."""

import pytest
import torch
from torchvision.ops import box_convert
from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

from detrt.families.detr.learner import DetrLearner
from detrt.families.loading import load_detector
from detrt.training.data import Batch
from tests.support.checkpoints import LABELS, small_detr

SIZES = [(128, 96), (90, 70), (64, 96)]


def batch_with(counts):
    torch.manual_seed(1)
    truth = [
        ((torch.rand(count, 2, 2) * torch.tensor(size)).sort(1).values.flatten(1), torch.randint(3, (count,)))
        for count, size in zip(counts, SIZES, strict=True)
    ]
    return Batch(torch.randint(256, (3, 96, 128, 3), dtype=torch.uint8), torch.tensor(SIZES), SIZES, truth)


@pytest.fixture(scope="module")
def models():
    theirs = small_detr()
    return theirs, DetrLearner(load_detector(theirs), list(LABELS.values()), {0: 0, 1: 1, 2: 2})


@pytest.mark.parametrize("counts", [(3, 0, 5), (0, 0, 0), (25, 1, 2)], ids=["mixed", "empty", "more than the queries"])
def test_the_loss_and_its_gradient_are_transformers(models, counts):
    (model, learner), batch = models, batch_with(counts)
    mask, labels = torch.zeros(3, 96, 128), []
    for slot, ((width, height), (xyxy, classes)) in enumerate(zip(SIZES, batch.truth, strict=True)):
        mask[slot, :height, :width] = 1
        boxes = box_convert(xyxy, "xyxy", "cxcywh") / torch.tensor([width, height] * 2)
        labels.append({"boxes": boxes, "class_labels": classes})

    # With auxiliary_loss, its decoder normalises between layers and is another model. So its layers are tapped.
    decoder, states = model.model.decoder, []
    hooks = [layer.register_forward_hook(lambda _, __, state: states.append(state)) for layer in decoder.layers]
    model.config.auxiliary_loss = False
    plain = model(pixel_values=learner.normalize(batch.image, batch.size), pixel_mask=mask)
    for hook in hooks:
        hook.remove()
    model.config.auxiliary_loss, states = True, decoder.layernorm(torch.stack(states))
    logits, boxes = model.class_labels_classifier(states), model.bbox_predictor(states).sigmoid()
    expected, parts, _ = ForObjectDetectionLoss(
        plain.logits, labels, "cpu", plain.pred_boxes, model.config, logits, boxes
    )
    assert {"loss_giou", "loss_giou_0", "loss_giou_1"} <= parts.keys()

    loss = learner.loss(batch)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    ours = torch.autograd.grad(loss, learner.model.input_projection.weight)
    torch.testing.assert_close(
        ours, torch.autograd.grad(expected, model.model.input_projection.weight), atol=1e-4, rtol=1e-3
    )
