"""What a family must do to load its models."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from detrt.core.errors import DetrtError
from detrt.export import hub
from detrt.export.checkpoints import Checkpoint, State, choose_model, read_checkpoint, without_prefix
from detrt.export.loaded import LoadedModel
from detrt.export.settings import Choices
from detrt.families.family import Family

log = logging.getLogger(__name__)


@dataclass
class Loader(ABC):
    """Makes a `LoadedModel` of each form in which a model may come. Only `from_state` is required."""

    family: Family
    source: str  # what messages call the model
    choices: Choices

    @abstractmethod
    def from_state(self, state: State) -> LoadedModel:
        """From its own tensors. `choices` holds the flags, and any saved configuration."""

    def from_checkpoint(self, checkpoint: Checkpoint) -> LoadedModel:
        state = self.own_tensors(checkpoint.state)
        self.choices.learn(checkpoint.saved)
        loaded = self.from_state(state)
        log.info("%s is a %s.", self.source, loaded.architecture or self.family.title)
        return loaded

    def from_pretrained(self, repo: str | Path) -> LoadedModel:
        """From a Hub id, or a folder that transformers saved. `choices` holds its configuration."""
        weights = hub.weights(repo)
        checkpoint = read_checkpoint(weights, self.choices, self.family.saved_arguments, self.family.landmarks)
        return self.from_checkpoint(checkpoint)

    def from_live(self, model: nn.Module, detector: nn.Module, weights: Checkpoint | None) -> LoadedModel:
        """From the user's `model`, which is `detector` or wraps it. It may be changed only if there are `weights`."""
        raise DetrtError(
            f"detrt cannot read a live {self.family.title}. Export its weights: torch.save(model.state_dict(), FILE)"
        )

    def own_tensors(self, state: State) -> State:
        """The model's tensors, without any wrapper's prefix."""
        return without_prefix(state, self.family.landmarks, self.source, self.choices)

    def is_detector(self, part: nn.Module) -> bool:
        """Whether this part of a live model is the detector itself. By default, the whole model is."""
        return True

    def find_detector(self, model: nn.Module, *, gets_weights: bool) -> nn.Module:
        """The detector inside whatever the user wrapped it in. If it `gets_weights`, the choice is among those."""
        detectors: dict[str, nn.Module] = {}
        for name, part in model.named_modules():
            prefix = f"{name}." if name else ""
            if not prefix.startswith(tuple(detectors)) and self.is_detector(part):
                detectors[prefix] = part
        if gets_weights or not detectors:
            return next(iter(detectors.values()), model)
        return detectors[choose_model(list(detectors), f"The {type(model).__name__}", self.choices)]

    def count_classes(self, state: State) -> int | None:
        """The `num_classes` that its library needs to build a model for these tensors, if they tell."""
        return None

    def complete_pickled(self, model: nn.Module) -> None:  # noqa: B027 (optional)
        """Adds what a model lacks that an earlier release of its library pickled."""

    def settings_of(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """A transformers configuration as saved settings."""
        return dict(configuration)

    def is_saved_by_transformers(self, state: State) -> bool:
        """Whether a transformers config.json beside these tensors may describe them."""
        return self.family.recognises(state)
