"""Fine-tunes a DETR."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detrt.core.errors import DetrtError
from detrt.export.layers import corners_of, xyxy_to_cxcywh
from detrt.export.loaded import LoadedModel, Prediction
from detrt.export.queries import warn_of_crowds
from detrt.families.detr.loaded import LoadedDetr
from detrt.families.detr.network import Detr
from detrt.families.detr.set_loss import set_loss
from detrt.training.data import Batch, Example
from detrt.training.learner import Learner, resized_layer


class DetrLearner(Learner):
    model: Detr

    @classmethod
    def require_trainable(cls, loaded: LoadedModel) -> None:
        assert isinstance(loaded, LoadedDetr)
        if loaded.panoptic:
            raise DetrtError(f"{loaded.source} is a panoptic DETR, and detrt trains no masks. Start from a plain DETR.")
        config = loaded.model.config
        if loaded.nms_iou is not None or config.detections != config.queries:
            raise DetrtError("DETR is trained on all its queries. Give --detections and --nms-iou to the export.")

    def __init__(self, loaded: LoadedModel, names: Sequence[str], known: Mapping[int, int]) -> None:
        super().__init__(loaded, names, known)
        no_object = {len(names): -1}  # the last slot of each head
        self.body = self.model.backbone
        self.head = resized_layer(self.model.class_labels_classifier, len(names) + 1, {**known, **no_object})
        self.model.class_labels_classifier = self.head
        self.model.config = replace(self.model.config, classes=len(names))

    def warn_of(self, examples: Sequence[Example]) -> None:
        warn_of_crowds([len(example.classes) for example in examples], self.model.config.queries)

    def loss(self, batch: Batch) -> Tensor:
        model = self.model
        states = model.decode_each(*model.encode(self.pixels(batch), batch.size))
        logits, cxcywh = model.read_out(model.decoder_norm(torch.stack(states)))
        with torch.autocast(logits.device.type, enabled=False):
            frames = zip(batch.truth, corners_of(batch.size), strict=True)
            truth = [(xyxy_to_cxcywh(xyxy) / corners, classes) for (xyxy, classes), corners in frames]
            return set_loss(logits, cxcywh, truth)

    def predict(self, batch: Batch) -> list[Prediction]:
        logits, cxcywh = self.model.predict(self.pixels(batch), batch.size)
        boxes, scores, classes, _ = self.model.select(logits, cxcywh, batch.size)
        return [Prediction(*frame) for frame in zip(boxes, scores, classes, strict=True)]
