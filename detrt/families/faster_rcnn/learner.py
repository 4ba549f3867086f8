"""Fine-tunes a Faster R-CNN."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList

from detrt.core.errors import DetrtError
from detrt.export.loaded import LoadedModel, Prediction
from detrt.families.faster_rcnn.loaded import LoadedFasterRCNN
from detrt.families.faster_rcnn.network import features_of
from detrt.families.faster_rcnn.pooling import pool_on_canvas
from detrt.training.data import Batch
from detrt.training.learner import Learner, resized_layer

BOXES_PER_IMAGE = 128  # that the box head learns from, as in Fast R-CNN's batch; torchvision takes 512

Tensors = dict[str, Tensor]


class FasterRCNNLearner(Learner):
    takes_crops = True

    @classmethod
    def require_trainable(cls, loaded: LoadedModel) -> None:
        assert isinstance(loaded, LoadedFasterRCNN)
        if loaded.skipped_levels:
            raise DetrtError("Fine-tuning trains every level of the RPN. Give --rpn-skip to the export.")
        if type(loaded.model.roi_heads.box_predictor) is not FastRCNNPredictor:
            raise DetrtError(f"{loaded.source} has a box predictor of its own, to which detrt cannot add classes.")

    def __init__(self, loaded: LoadedModel, names: Sequence[str], known: Mapping[int, int]) -> None:
        super().__init__(loaded, names, known)
        self.body = getattr(self.model.backbone, "body", self.model.backbone)
        self.head = self.model.roi_heads.box_predictor
        with_background = {**known, 0: 0}
        self.head.cls_score = resized_layer(self.head.cls_score, len(loaded.labels), with_background)
        self.head.bbox_pred = resized_layer(self.head.bbox_pred, len(loaded.labels), with_background, rows=4)
        sampler = self.model.roi_heads.fg_bg_sampler
        sampler.batch_size_per_image = min(sampler.batch_size_per_image, BOXES_PER_IMAGE)

    def _forward(self, batch: Batch, targets: list[Tensors] | None) -> tuple[list[Tensors], Tensors]:
        """torchvision's own forward, after our preprocessing: each frame's detections, and the losses."""
        pixels = self.pixels(batch)
        heads = self.model.roi_heads
        images = ImageList(pixels, [(height, width) for width, height in batch.size.tolist()])
        features = features_of(self.model.backbone, pixels)
        proposals, rpn_losses = self.model.rpn(images, features, targets)
        with torch.no_grad():
            pool_on_canvas(heads.box_roi_pool, features, pixels.new_ones(1, 4), (pixels.shape[3], pixels.shape[2]))
        found, box_losses = heads(features, proposals, images.image_sizes, targets)
        return found, rpn_losses | box_losses

    def loss(self, batch: Batch) -> Tensor:
        _, losses = self._forward(batch, [{"boxes": boxes, "labels": classes} for boxes, classes in batch.truth])
        return sum(losses.values())

    def predict(self, batch: Batch) -> list[Prediction]:
        frames, _ = self._forward(batch, None)
        return [Prediction(found["boxes"], found["scores"], found["labels"]) for found in frames]
