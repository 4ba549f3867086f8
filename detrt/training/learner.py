"""A model of any family as the training loop sees it: a new head, a loss and detections."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from detrt.core.detections import Detections
from detrt.export.backbones import batch_norms
from detrt.export.layers import Normalize
from detrt.export.loaded import LoadedModel, Prediction
from detrt.training.data import Batch
from detrt.training.examples import Example
from detrt.training.options import TrainingOptions

# Multiples of the learning rate.
BACKBONE_RATE = 0.1
HEAD_RATE = 10.0


def resized_layer(layer: nn.Linear, classes: int, known: Mapping[int, int], rows: int = 1) -> nn.Linear:
    """A layer with `rows` outputs for each class. `known` gives the old id of those that keep their weights."""
    resized = nn.Linear(layer.in_features, classes * rows)
    nn.init.normal_(resized.weight, std=0.001)
    nn.init.zeros_(resized.bias)
    for name in ("weight", "bias"):
        new = getattr(resized, name).data.unflatten(0, (-1, rows))  # by class
        old = getattr(layer, name).data.unflatten(0, (-1, rows))
        new[list(known)] = old[list(known.values())]
    return resized


class Learner(ABC):
    """Changes a loaded model, in place, into one with other classes. A family's subclass sets `body` and `head`."""

    model: nn.Module
    body: nn.Module  # the backbone, without any pyramid
    head: nn.Module  # the layers that have a part for each class

    takes_crops: ClassVar[bool] = False  # whether what it learns in a part of a frame holds in the whole
    ignores_unsure: ClassVar[bool] = False  # whether its loss reads `Batch.unsure`. If not, those are painted over

    # What `distill` trains it with.
    rate: ClassVar[float] = TrainingOptions.lr
    batch: ClassVar[int] = TrainingOptions.train_batch

    @classmethod  # noqa: B027 (optional)
    def require_trainable(cls, loaded: LoadedModel) -> None:
        """Refuses a model of its family that it cannot train."""

    def __init__(self, loaded: LoadedModel, names: Sequence[str], known: Mapping[int, int]) -> None:
        """`known` maps the new id of each class that the model has already to its old one."""
        self.loaded = loaded
        self.model = loaded.model
        self.normalize = Normalize(loaded.mean, loaded.std)
        loaded.labels = ["background", *names] if loaded.has_background else list(names)

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def predict(self, batch: Batch) -> list[Prediction]: ...

    def warn_of(self, examples: Sequence[Example]) -> None:  # noqa: B027 (optional)
        """Warns of examples that the model cannot learn in full."""

    def parameter_groups(self, rate: float, freeze_backbone: bool) -> list[dict[str, Any]]:
        """Batch norm is always frozen, since a few frames give no statistics. So is a ResNet's first stage."""
        self.model.requires_grad_(True)
        self.body.requires_grad_(not freeze_backbone)
        first_stage = [part for name, part in self.body.named_children() if name in ("conv1", "layer1")]
        for part in (*first_stage, *batch_norms(self.model)):
            part.requires_grad_(False)

        factors = dict.fromkeys(self.model.parameters(), 1.0)
        factors |= dict.fromkeys(self.body.parameters(), BACKBONE_RATE)
        factors |= dict.fromkeys(self.head.parameters(), HEAD_RATE)
        trained = [parameter for parameter in factors if parameter.requires_grad]
        return [
            {"params": [parameter for parameter in trained if factors[parameter] == factor], "lr": factor * rate}
            for factor in (BACKBONE_RATE, 1.0, HEAD_RATE)
        ]

    def to(self, device: str) -> None:
        self.model.to(device)
        self.normalize.to(device)

    def train(self) -> None:
        self.model.train()
        for norm in batch_norms(self.model):
            norm.eval()

    def pixels(self, batch: Batch) -> Tensor:
        """[B, 3, H, W], normalised."""
        return self.normalize(batch.image, batch.size).contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def detect(self, batch: Batch) -> list[Detections]:
        """In the pixels of each frame as it was read."""
        self.model.eval()
        results = []
        for found, (width, height), frame in zip(self.predict(batch), batch.size.tolist(), batch.frames, strict=True):
            on_canvas = Detections(
                found.xyxy.cpu().numpy(), found.scores.cpu().numpy(), found.classes.int().cpu().numpy()
            )
            results.append(on_canvas.rescaled((width, height), frame))
        return results
