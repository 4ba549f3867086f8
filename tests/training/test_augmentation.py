from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from detrt.core.canvas import ResizeRule
from detrt.families.faster_rcnn.student_loss import student_loss
from detrt.training.augmentation import Augmentation, whole, without_unsure
from detrt.training.data import batches
from detrt.training.examples import Example
from tests.support import shapes

SCALING = ResizeRule("torchvision", 128, 192)
STRETCHING = ResizeRule("detr", 160, 160, (160, 160))

IMAGE = np.zeros((64, 96, 3), np.uint8)
IMAGE[10:30, 8:40] = 255
EXAMPLE = Example(Path("a.png"), np.float32([[8, 10, 40, 30], [200, 0, 300, 9]]), np.array([1, 2]))


@pytest.mark.parametrize(
    ("augmentation", "size"),
    [
        (Augmentation(SCALING, mirror=True), (192, 128)),
        (Augmentation(SCALING, mirror=True, jitter=True), (192, 128)),
        (Augmentation(SCALING, jitter=True, crop=96), (96, 96)),
        (Augmentation(SCALING, crop=160), (160, 128)),
        (Augmentation(STRETCHING, mirror=True, jitter=True), (160, 160)),
    ],
)
def test_boxes_follow_their_pixels_and_every_view_has_one_size(augmentation, size):
    random = np.random.default_rng(0)
    views = [augmentation.view(EXAMPLE, IMAGE, random) for _ in range(40)]
    (batch,) = batches(views, 40, "cpu")
    assert batch.size.tolist() == [list(size)] * 40
    assert sum(len(classes) for _, classes in batch.truth) > 30
    for pixels, (boxes, classes), unsure in zip(batch.image.numpy(), batch.truth, batch.unsure, strict=True):
        x, y, width, height = cv2.boundingRect((pixels[..., 0] > 160).astype(np.uint8))
        assert classes.tolist() in ([1], [])
        for box in [*boxes, *unsure] if width else []:  # a sliver is unsure
            np.testing.assert_allclose(box, [x, y, x + width, y + height], atol=2)
    assert len({view.image.tobytes() for view in views}) > 1


def test_a_crop_keeps_the_shape_that_stretching_gives():
    random = np.random.default_rng(0)
    views = [Augmentation(STRETCHING, crop=96).view(EXAMPLE, IMAGE, random) for _ in range(20)]
    sides = np.vstack([view.xyxy[:, 2:] - view.xyxy[:, :2] for view in views])
    np.testing.assert_allclose(sides.max(0), [32 * 160 / 96, 20 * 160 / 64], atol=1)


def test_an_unsure_box_is_painted_over_but_no_object():
    view = whole(replace(EXAMPLE, unsure=np.float32([[30, 0, 60, 40]])), IMAGE, ResizeRule("torchvision", 64, 96))
    image = without_unsure(view).image[..., 0]
    assert (image[20, 35], image[20, 50], image[20, 70]) == (255, 114, 0)


def test_the_students_loss_does_not_teach_an_unsure_box_as_background(tiny_model):
    image, xyxy, classes = shapes.scene(1000, (128, 128), count=1)
    unlabelled = Example(Path("a.png"), xyxy[:0], classes[:0])
    losses = []
    for example in unlabelled, replace(unlabelled, unsure=xyxy):
        (batch,) = batches([whole(example, image, SCALING)], 1, "cpu")
        with torch.no_grad():
            pixels = tiny_model.transform.normalize(shapes.as_tensor(image))[None]
            losses.append(student_loss(tiny_model, pixels, batch).item())
    assert losses[1] < losses[0] / 2
