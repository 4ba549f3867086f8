"""The object that describes a family of models. This module imports nothing slow."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from detrt.core.canvas import ResizeRule
from detrt.core.options import Options

if TYPE_CHECKING:
    from detrt.families.loader import Loader
    from detrt.inspection.inner_views import InnerViews
    from detrt.training.learner import Learner

Part = TypeVar("Part")


@dataclass(frozen=True)
class Lazy(Generic[Part]):
    """A class that is imported on first use, since its module is slow to load."""

    module: str
    name: str

    def load(self) -> type[Part]:
        return cast(type[Part], getattr(import_module(self.module), self.name))


@dataclass(frozen=True)
class TorchvisionModel:
    """What the name of one of torchvision's models implies."""

    architecture: str
    resize: ResizeRule


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that the rest of detrt knows of a family. Patterns are regular expressions."""

    name: str  # in the manifest
    title: str  # in messages
    maker: str = ""  # the library whose models it takes, if others make models of the same name
    has_background: bool = False  # whether class 0 is no class
    has_standard_size: bool = True  # at which a Hub model can run that has no image processor

    # How its models are named and recognised.
    landmarks: str  # a pattern for the start of some of its tensors' names, after any wrapper's prefix
    relatives: Mapping[str, str] = field(default_factory=dict)  # patterns of look-alikes that it refuses, with titles
    model_types: tuple[str, ...] = ()  # the values of `model_type` in a transformers config.json
    hub_aliases: Mapping[str, str] = field(default_factory=dict)  # short names, with their Hub ids
    torchvision_models: Mapping[str, TorchvisionModel] = field(default_factory=dict)  # by name

    options: type[Options] | None = None  # its own, for export, tune and finetune
    saved_arguments: tuple[str, ...] = ()  # patterns for its settings, sought at any depth of a checkpoint
    levers: tuple[str, ...] = ()  # its own options that trade accuracy for speed

    loader: "Lazy[Loader]"
    learner: "Lazy[Learner] | None" = None  # without one, it cannot be fine-tuned
    views: "Lazy[InnerViews] | None" = None  # without them, `inspect` shows only what every model has

    @property
    def full_title(self) -> str:
        owner = f"{self.maker}'" if self.maker.endswith("s") else f"{self.maker}'s"
        return f"{self.title} ({owner})" if self.maker else self.title

    def relative_among(self, tensor_names: Iterable[str]) -> str | None:
        """The title of the look-alike that has such tensors, if there is one."""
        names = "\n".join(tensor_names)
        return next((title for pattern, title in self.relatives.items() if re.search(pattern, names)), None)

    def has_landmarks(self, tensor_names: Iterable[str]) -> bool:
        return any(re.search(rf"\b(?:{self.landmarks})", name) for name in tensor_names)

    def recognises(self, tensor_names: Iterable[str]) -> bool:
        names = list(tensor_names)
        return self.has_landmarks(names) and self.relative_among(names) is None
