"""Each model family as the export workflow sees it: its settings, its fixed-shape form, its reference."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.transforms.functional import normalize

from detrt.canvas import ResizeRule, Size
from detrt.detections import Detections, Image, size_of
from detrt.errors import DetrtError
from detrt.export.detr import Detr
from detrt.export.faster_rcnn import FixedFasterRCNN
from detrt.export.ops import Operators
from detrt.manifest import Manifest


class Family(ABC):
    name: str
    source: str
    labels: Sequence[str]
    resize: ResizeRule
    mean: tuple[float, ...]
    std: tuple[float, ...]
    score_threshold: float
    background: tuple[str, ...] = ()  # the labels before the first real class

    @abstractmethod
    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        """The module that maps (image, size) to (boxes, scores, classes, count)."""

    @abstractmethod
    def _detect(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        """The original model on normalised, padded pixels [1, 3, H, W]: boxes, scores, classes."""

    def manifest(self, canvas: Size, batch: int, max_detections: int) -> Manifest:
        return Manifest(
            family=self.name,
            source=self.source,
            labels=tuple(self.labels),
            canvas=canvas,
            batch=batch,
            resize=self.resize,
            mean=self.mean,
            std=self.std,
            max_detections=max_detections,
            score_threshold=self.score_threshold,
        )

    @torch.no_grad()
    def reference(self, frame: Image, size: Size, canvas: Size) -> Detections:
        """What PyTorch finds when it resizes `frame` to `size` itself, and pads it to `canvas`."""
        pixels = torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
        pixels = nn.functional.interpolate(pixels, size[::-1], mode="bilinear", antialias=self.resize.antialias)
        pixels = normalize(pixels, self.mean, self.std)
        pixels = nn.functional.pad(pixels, (0, canvas[0] - size[0], 0, canvas[1] - size[1]))
        boxes, scores, classes = (tensor.numpy() for tensor in self._detect(pixels, size))
        return Detections(boxes, scores, classes.astype(np.int32), self.labels).rescaled(size, size_of(frame))


class FasterRCNNFamily(Family):
    name = "faster_rcnn"
    background = ("background",)

    def __init__(self, model: FasterRCNN, source: str, labels: Sequence[str] = ()) -> None:
        transform, heads = model.transform, model.roi_heads
        if transform.fixed_size is not None:
            raise DetrtError("The model stretches frames to a fixed_size; detrt needs a min_size and max_size.")
        self.model, self.source = model.eval(), source
        classes = heads.box_predictor.cls_score.out_features
        self.labels = labels or [*self.background, *(f"class_{i}" for i in range(1, classes))]
        self.resize = ResizeRule("torchvision", transform.min_size[-1], transform.max_size)
        self.mean, self.std = tuple(map(float, transform.image_mean)), tuple(map(float, transform.image_std))
        self.score_threshold = float(heads.score_thresh)

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        return FixedFasterRCNN(self.model, canvas, ops)

    def _detect(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        images = ImageList(pixels, [size[::-1]])
        features = self.model.backbone(pixels)
        features = {"0": features} if isinstance(features, Tensor) else features
        proposals, _ = self.model.rpn(images, features)
        # torchvision guesses the pooler's scales from the first valid size that it sees, and keeps them.
        # A small frame on a large canvas misleads it, so it is shown the canvas first.
        pooler = self.model.roi_heads.box_roi_pool
        pooler.scales = None
        pooler(features, [pixels.new_zeros(0, 4)], [pixels.shape[2:]])
        (found,), _ = self.model.roi_heads(features, proposals, images.image_sizes)
        return found["boxes"], found["scores"], found["labels"]


class DetrFamily(Family):
    name = "detr"
    score_threshold = 0.0

    def __init__(self, model: Detr, source: str, resize: ResizeRule, labels: Sequence[str] = ()) -> None:
        self.model, self.source, self.resize = model.eval(), source, resize
        self.labels = labels or [f"class_{i}" for i in range(model.config.classes)]
        self.mean, self.std = model.config.mean, model.config.std

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        return self.model

    def _detect(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores, classes, _ = self.model.detect(pixels, torch.tensor([size]))
        return boxes[0], scores[0], classes[0]


def family_of(model: object) -> Family:
    """Wraps a copy of a live model, so that the caller's keeps its device, precision and mode."""
    if isinstance(model, FasterRCNN) and not (model.roi_heads.has_mask() or model.roi_heads.has_keypoint()):
        return FasterRCNNFamily(copy.deepcopy(model).cpu().float(), type(model).__name__)
    raise DetrtError(
        f"Cannot export a {type(model).__name__}. Pass a torchvision FasterRCNN, or a name such as detr-resnet-50."
    )
