"""torchvision's results in the form of our two operators, and inputs that make them work hard."""

from contextlib import suppress

import numpy as np

from detrt.core.detections import Detections, size_of
from detrt.core.matching import SAME_PIXELS, compare
from detrt.core.operators import BatchedNMS

with suppress(ModuleNotFoundError):  # comparing detections needs no PyTorch
    import torch
    import torchvision

    from detrt.export.pooling import RoIMaxPool
    from detrt.families.faster_rcnn.pooling import read_pooler


def clustered_boxes(rng, shape, centres=12):
    """Boxes that overlap in long chains, with scores of which many are tied."""
    middle = rng.uniform(40, 400, (centres, 2))[rng.integers(centres, size=shape)] + rng.normal(0, 14, (*shape, 2))
    half = rng.uniform(15, 40, (*shape, 2))
    scores = rng.integers(-20, 200, shape) / 200
    return np.concatenate([middle - half, middle + half], -1).astype(np.float32), scores.astype(np.float32)


NMS_CASES = {
    "levels": (BatchedNMS(0.7, -0.05, 300), (2, 3, 333)),
    "classes": (BatchedNMS(0.5, 0.6, 100), (2, 9, 70)),
    "cut short within a group": (BatchedNMS(0.8, 0.0, 5), (1, 2, 100)),
    "fewer survivors than slots": (BatchedNMS(0.1, 0.2, 200), (2, 2, 150)),
    "one box": (BatchedNMS(0.5, -1.0, 1), (1, 1, 1)),
    "nothing passes": (BatchedNMS(0.5, 2.0, 10), (2, 3, 40)),
    "a thousand": (BatchedNMS(0.7, -1.0, 1000), (1, 2, 1000)),
}


def nms(op, boxes, scores):
    batch, k = len(boxes), op.max_output
    best = np.zeros((batch, k, 4), np.float32), np.zeros((batch, k), np.float32), np.zeros((batch, k), np.int32)
    counts = np.zeros(batch, np.int32)
    for image in range(batch):
        kept = []
        for group, (own_boxes, own_scores) in enumerate(zip(boxes[image], scores[image], strict=True)):
            (index,) = np.nonzero(own_scores > np.float32(op.score_threshold))
            chosen = torchvision.ops.nms(*map(torch.tensor, (own_boxes[index], own_scores[index])), op.iou_threshold)
            kept += [(own_boxes[i], own_scores[i], group) for i in index[chosen.numpy()]]
        kept = sorted(kept, key=lambda row: -row[1])[:k]
        counts[image] = len(kept)
        for place, row in enumerate(kept):
            best[0][image, place], best[1][image, place], best[2][image, place] = row
    return (*best, counts)


POOLERS = {
    "pyramid": (3, 7, 2),  # levels, output size, sampling ratio
    "one level, oblong": (1, (3, 4), 3),
    "adaptive": (3, 3, -1),
    "max": (1, 7, None),
}


def roi_align_case(kind="pyramid", channels=16, dtype=np.float32):
    """The operator, its inputs and torchvision's result. Boxes reach every level and past every border."""
    rng, (levels, side, samples) = np.random.default_rng(0), POOLERS[kind]
    features = [rng.normal(size=(2, channels, 24 >> i, 32 >> i)).astype(dtype) for i in range(levels)]
    corner = rng.uniform(-12, 110, (2, 30, 2))
    boxes = np.concatenate(
        [corner, corner + 2 ** rng.uniform(-1, 7, (2, 30, 1)) * rng.uniform(0.6, 1.4, (2, 30, 2))], 2
    )
    boxes[0, :4] = [0, 0, 0, 0], [0, 0, 128, 96], [8, 8, 40, 40], [4, 4, 20, 20]  # empty, whole, on two level borders
    boxes = boxes.astype(np.float32)
    pyramid = {str(i): torch.tensor(level).float() for i, level in enumerate(features)}
    pooler = (
        torchvision.ops.MultiScaleRoIAlign(list(pyramid), side, samples, canonical_scale=32)
        if samples
        else RoIMaxPool(side, stride=4)
    )
    expected = pooler(pyramid, list(torch.tensor(boxes)), [(96, 128)] * 2)
    return (
        read_pooler(pooler, pyramid, (128, 96)),
        boxes,
        features,
        expected.permute(0, 2, 3, 1).unflatten(0, (2, 30)).numpy(),
    )


def assert_same_detections(expected, found, limit, at_least=1):
    agreement = compare(zip(expected, found, strict=True), SAME_PIXELS, limit)
    assert (agreement.missed, agreement.extra) == (0, 0), str(agreement)
    assert agreement.matched >= at_least


def torchvision_detections(model, frame):
    """The whole model, with its own preprocessing."""
    with torch.no_grad():
        (found,) = model([torch.from_numpy(frame).permute(2, 0, 1).flip(0) / 255])
    found = Detections(found["boxes"].numpy(), found["scores"].numpy(), found["labels"].int().numpy())
    return found.rescaled(size_of(frame), size_of(frame))


def transformers_detections(model, processor, frame):
    """As transformers' manual has it."""
    with torch.no_grad():
        outputs = model(**processor(images=frame[..., ::-1].copy(), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=[frame.shape[:2]])
    order = found["scores"].argsort(descending=True, stable=True)
    boxes, scores, classes = (found[key][order] for key in ("boxes", "scores", "labels"))
    found = Detections(boxes.numpy(), scores.numpy(), classes.int().numpy())
    return found.rescaled(size_of(frame), size_of(frame))
