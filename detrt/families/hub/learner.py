"""Fine-tunes one of transformers' detectors, with its own loss."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detrt.core.errors import DetrtError
from detrt.export.layers import xyxy_to_cxcywh
from detrt.export.loaded import LoadedModel, Prediction
from detrt.export.queries import warn_of_crowds
from detrt.families.hub import processing
from detrt.families.hub.loaded import LoadedHubModel
from detrt.families.hub.network import FixedHubModel, Framing
from detrt.training.data import Batch, Example
from detrt.training.learner import Learner, resized_layer

_BY_CLASS = re.compile(r"class_embed|class_labels_classifier|enc_score_head")  # layers with a row for each class
_NEW_CLASS_BIAS = -4.6  # a sigmoid of 0.01, as the focal loss needs at the start


class HubLearner(Learner):
    loaded: LoadedHubModel
    model: Any

    @classmethod
    def require_trainable(cls, loaded: LoadedModel) -> None:
        assert isinstance(loaded, LoadedHubModel)
        if loaded.is_trimmed or loaded.nms_iou is not None:
            raise DetrtError(
                f"A {loaded.architecture} is trained whole. Give --decoder-layers and --nms-iou to the export."
            )

    def __init__(self, loaded: LoadedModel, names: Sequence[str], known: Mapping[int, int]) -> None:
        super().__init__(loaded, names, known)
        config = self.model.config
        layers = {name: part for name, part in self.model.named_modules(remove_duplicate=False) if _is_head(name, part)}
        resized: dict[Tensor, nn.Module] = {}  # by old weight, so that layers which shared one still do
        for name, layer in layers.items():
            if layer.weight not in resized:
                resized[layer.weight] = _for_classes(layer, config.num_labels, len(names), known)
            self.model.set_submodule(name, resized[layer.weight])
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}

        self.head = nn.ModuleList(resized.values())
        inner = self.model.model
        self.body = inner.backbone if hasattr(inner, "backbone") else inner.conv_encoder
        slots = len(names) + self.loaded.selection.softmax
        self.loaded.selection = processing.selection(self.loaded.processor, config.num_queries, slots)
        self._constants = [parameter for parameter in self.model.parameters() if not parameter.requires_grad]

    def parameter_groups(self, rate: float, freeze_backbone: bool) -> list[dict[str, Any]]:
        """What transformers never trains stays as it is."""
        groups = super().parameter_groups(rate, freeze_backbone)
        for parameter in self._constants:
            parameter.requires_grad_(False)
        return [group | {"params": [each for each in group["params"] if each.requires_grad]} for group in groups]

    def warn_of(self, examples: Sequence[Example]) -> None:
        warn_of_crowds([len(example.classes) for example in examples], self.model.config.num_queries)

    def _framing(self, batch: Batch) -> Framing:
        return self.loaded.framing((batch.image.shape[2], batch.image.shape[1]))

    def loss(self, batch: Batch) -> Tensor:
        framing = self._framing(batch)
        labels = [
            {"boxes": xyxy_to_cxcywh(xyxy) / scale, "class_labels": classes}
            for (xyxy, classes), scale in zip(batch.truth, framing.scale(batch.size), strict=True)
        ]
        return self.model(**framing.inputs(self.pixels(batch), batch.size), labels=labels, return_dict=True).loss

    def predict(self, batch: Batch) -> list[Prediction]:
        model = FixedHubModel(self.model, self.normalize, self._framing(batch), self.loaded.selection)
        boxes, scores, classes, _ = model(batch.image, batch.size)
        return [Prediction(*frame) for frame in zip(boxes, scores, classes, strict=True)]


def _is_head(name: str, part: nn.Module) -> bool:
    return isinstance(part, nn.Linear | nn.Embedding) and bool(_BY_CLASS.search(name))


@torch.no_grad()
def _for_classes(layer: Any, old_classes: int, classes: int, known: Mapping[int, int]) -> nn.Module:
    """A slot after the classes, for no object or for padding, keeps its weights."""
    has_slot = len(layer.weight) > old_classes
    rows = {**known, classes: -1} if has_slot else dict(known)
    if isinstance(layer, nn.Embedding):
        table = nn.Embedding(classes + has_slot, layer.embedding_dim, classes if has_slot else None)
        table.weight[list(rows)] = layer.weight[list(rows.values())]
        return table
    resized = resized_layer(layer, classes + has_slot, rows)
    if not has_slot:
        resized.bias[[index for index in range(classes) if index not in known]] = _NEW_CLASS_BIAS
    return resized
