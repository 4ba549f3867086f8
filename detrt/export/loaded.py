"""A PyTorch model of any family, as export, tuning and fine-tuning see it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.functional import normalize

from detrt.core.canvas import ResizeRule, Size, round_canvas
from detrt.core.detections import Detections, Image, size_of
from detrt.core.manifest import Distilled, Manifest, Panoptic
from detrt.datasets.labels import Labels
from detrt.export.ops import Operators
from detrt.export.settings import Choices
from detrt.tuning.levers import Ladders, Levers

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Prediction(NamedTuple):
    """What a PyTorch model finds in one frame."""

    xyxy: Tensor  # in canvas pixels
    scores: Tensor
    classes: Tensor


class LoadedModel(ABC):
    """A model with its weights, and every setting that they do not hold. Each family has a subclass."""

    family: ClassVar[str]  # its name
    has_background: ClassVar[bool] = False  # whether class 0 is no class
    takes_any_stretch: ClassVar[bool] = False  # whether --short-side scales the size that it stretches frames to

    # Options of its family that labelled images can settle, with the values to try. A wrong major one ruins every
    # detection, so it is tried first, and in combination with others.
    major_doubts: ClassVar[Mapping[str, Sequence[Any]]] = _NOTHING
    minor_doubts: ClassVar[Mapping[str, Sequence[Any]]] = _NOTHING
    assumption_phrases: ClassVar[Mapping[str, str]] = _NOTHING  # for the warning, by option; {} is the value

    # The subclass sets these.
    model: nn.Module
    source: str  # what messages call it
    labels: Sequence[str]
    resize: ResizeRule
    mean: tuple[float, ...]
    std: tuple[float, ...]
    score_threshold: float = 0.0
    architecture: str = ""  # such as its backbone, if it was built from tensors
    size_limit: Size | None = None  # the size that its image processor fits every frame in
    panoptic: Panoptic | None = None

    # Loading sets these.
    distilled: Distilled | None = None
    assumed: Mapping[str, str] = _NOTHING
    open_settings: frozenset[str] = frozenset()  # those for which labelled images may show a better value
    other_models: Sequence[str] = ()  # in the same checkpoint, by their --weights-key
    saved_names: Mapping[str, Any] = _NOTHING  # what may be its class names, by where they were found

    @abstractmethod
    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        """The module that maps (image, size) to (boxes, scores, classes, count)."""

    @abstractmethod
    def predict(self, pixels: Tensor, size: Size) -> Prediction:
        """The original model on normalised, padded pixels [1, 3, H, W]. The export is checked against this."""

    def trim(self, choices: Choices) -> None:  # noqa: B027 (optional)
        """Takes out the parts that the user's options do without."""

    def ladders(self, given: Levers) -> Ladders:
        """The settings of its family's levers for `tune` to try. The model has the `given` ones already."""
        return {}

    def own_settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """What a fine-tuned checkpoint must save, beside the `shared` settings, to be loaded with no flags."""
        return {}

    def require_same_as_live(self, frames: Iterable[Image]) -> None:  # noqa: B027 (optional)
        """Refuses a live model whose real calls do more to these frames than the export would."""

    def padded_labels(self, given: Labels) -> Labels:
        """The user's class names, with any entry that they may leave out for this model."""
        return given

    def take_labels(self, id2label: Mapping[Any, str] | None) -> None:
        """A configuration that was copied from another model names another number of classes, and is ignored."""
        names = {int(index): name for index, name in (id2label or {}).items()}
        if len(names) == len(self.labels):
            self.labels = [names[index] for index in sorted(names)]

    def canvas_for(self, frame: Size | None) -> Size:
        """The smallest canvas for frames of this size, or for any landscape frame."""
        if self.size_limit:
            return round_canvas(self.resize.fitted(frame, self.size_limit) if frame else self.size_limit)
        return self.resize.canvas_for(frame)

    def fit_to(self, canvas: Size) -> None:  # noqa: B027 (optional)
        """Is told the canvas before it is traced, and may change its `resize` to suit."""

    def manifest(self, canvas: Size, batch: int, max_detections: int) -> Manifest:
        return Manifest(
            family=self.family,
            source=self.source,
            labels=tuple(self.labels),
            canvas=canvas,
            batch=batch,
            resize=self.resize,
            mean=self.mean,
            std=self.std,
            max_detections=max_detections,
            score_threshold=self.score_threshold,
            assumed=dict(self.assumed),
            panoptic=self.panoptic,
            distilled=self.distilled,
        )

    def pixels(self, frame: Image, size: Size, canvas: Size) -> Tensor:
        """[1, 3, H, W]: `frame` as PyTorch resizes it to `size`, normalises it and pads it to `canvas`."""
        pixels = torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
        pixels = nn.functional.interpolate(pixels, size[::-1], mode="bilinear", antialias=self.resize.antialias)
        pixels = normalize(pixels, self.mean, self.std)
        return nn.functional.pad(pixels, (0, canvas[0] - size[0], 0, canvas[1] - size[1]))

    @torch.no_grad()
    def reference(self, frame: Image, size: Size, canvas: Size) -> Detections:
        """What PyTorch finds in those pixels."""
        found = self.predict(self.pixels(frame, size, canvas), size)
        classes = found.classes.numpy().astype(np.int32)
        return Detections(found.xyxy.numpy(), found.scores.numpy(), classes, self.labels).rescaled(size, size_of(frame))
