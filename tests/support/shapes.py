"""Generated scenes, and a tiny Faster R-CNN trained on them. Random weights would pass any parity test."""

import itertools
from contextlib import suppress

import cv2
import numpy as np

with suppress(ModuleNotFoundError):  # the scenes need no PyTorch
    import torch
    from torch import nn
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

LABELS = ["background", "square", "disc", "triangle"]
COLOURS = {1: (50, 50, 220), 2: (50, 200, 50), 3: (220, 120, 40)}  # a swap of red and blue shows


def scene(seed, size=(160, 128), count=3):
    """A BGR frame, its boxes and their classes."""
    rng = np.random.default_rng(seed)
    width, height = size
    image = cv2.resize(rng.integers(70, 150, (6, 6, 3), np.uint8), size)
    boxes, classes = [], rng.integers(1, 4, count)
    for kind in classes.tolist():
        w = int(min(size) * rng.uniform(0.14, 0.55 if count < 6 else 0.22))
        h = int(w * rng.uniform(0.8, 1.25))
        x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
        colour = (COLOURS[kind] + rng.integers(-30, 30, 3)).tolist()
        if kind == 1:
            cv2.rectangle(image, (x, y, w, h), colour, -1)
        elif kind == 2:
            cv2.ellipse(image, ((x + w / 2, y + h / 2), (w, h), 0), colour, -1)
        else:
            cv2.fillPoly(image, [np.array([[x, y + h], [x + w, y + h], [x + w // 2, y]], np.int32)], colour)
        boxes.append([x, y, x + w, y + h])
    return image, np.array(boxes, np.float32).reshape(-1, 4), classes


def video(path, frames=128):
    """With a new scene in each frame."""
    from tests.support import clips  # late, since the GPU tests run where PyAV may be missing

    return clips.write(path, [clips.ycbcr(scene(5000 + seed, (192, 128), count=5)[0] / 255) for seed in range(frames)])


def awkward_frames():
    return {
        "ordinary": scene(1000)[0],
        "blank": np.full((128, 160, 3), 110, np.uint8),
        "crowded": scene(1001, (320, 256), count=25)[0],
        "portrait": scene(1002, (120, 170))[0],
        "odd": scene(1003, (203, 117))[0],
        "large": scene(1004, (777, 601))[0],
    }


def as_tensor(frame):
    return torch.from_numpy(frame).permute(2, 0, 1).flip(0) / 255


def untrained():
    widths = 8, 16, 24, 32
    stages = [Conv2dNormActivation(3, widths[0], stride=2)]
    for before, after in itertools.pairwise(widths):
        stages.append(nn.Sequential(Conv2dNormActivation(before, after, stride=2), Conv2dNormActivation(after, after)))
    backbone = BackboneWithFPN(nn.Sequential(*stages), {"1": "0", "2": "1", "3": "2"}, list(widths[1:]), 16)
    return FasterRCNN(
        backbone,
        min_size=128,
        max_size=192,
        rpn_anchor_generator=AnchorGenerator(((16,), (32,), (48,), (72,)), ((0.75, 1.0, 1.33),) * 4),
        rpn_pre_nms_top_n_train=100,
        rpn_post_nms_top_n_train=60,
        rpn_pre_nms_top_n_test=200,  # the coarsest level has fewer anchors than this
        rpn_post_nms_top_n_test=150,
        rpn_batch_size_per_image=64,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 5, 2, canonical_scale=48),
        box_head=TwoMLPHead(16 * 25, 64),
        box_predictor=FastRCNNPredictor(64, len(LABELS)),
        box_batch_size_per_image=32,
        box_detections_per_img=30,
    )


def trained(steps=400):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the weights must not depend on the number of cores
    model = untrained().train()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps)
    for step in range(steps):
        scenes = [scene(3 * step + i, (128, 128)) for i in range(3)]
        targets = [{"boxes": torch.from_numpy(b), "labels": torch.from_numpy(c)} for _, b, c in scenes]
        optimiser.zero_grad()
        sum(model([as_tensor(image) for image, _, _ in scenes], targets).values()).backward()
        optimiser.step()
        schedule.step()
    return model.eval()
