"""The partial checkpoint from which an unfinished run goes on."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from detrt.core.errors import DetrtError
from detrt.core.options import flag
from detrt.datasets.coco import Dataset
from detrt.training.loop import Loop
from detrt.training.options import TrainingOptions
from detrt.training.results import EpochResult
from detrt.training.saving import save

log = logging.getLogger(__name__)


def partial_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}.partial{path.suffix}")


def require_resumable(path: Path, resume: bool) -> None:
    """An unfinished run is neither overwritten nor taken up unasked."""
    partial = partial_of(path)
    if resume and not partial.exists():
        state = f"{path} is finished" if path.exists() else "Leave out --resume to start"
        raise DetrtError(f"There is no {partial} to resume from. {state}.")
    if partial.exists() and not resume:
        raise DetrtError(f"{partial} holds an unfinished run. Add --resume to go on with it, or delete it.")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class PartialCheckpoint:
    """The file beside `output` that holds a loop's state after its latest epoch."""

    def __init__(self, output: Path, loop: Loop, validation: Dataset) -> None:
        self.path = partial_of(output)
        self._loop = loop
        self._validation = _digest(([path.name for path in validation.images.values()], validation.annotations))

        # These must be the same for a run to go on. Folders may move.
        rows = [(each.path.name, each.xyxy.tolist(), each.classes.tolist()) for each in loop.examples]
        shapes = [list(tensor.shape) for tensor in loop.learner.model.state_dict().values()]
        self._options = {flag(name): value for name, value in asdict(loop.plan).items()}
        self._digests = {"the data": _digest(rows), "the model or its settings": _digest((loop.configuration, shapes))}

    def write(self, history: list[EpochResult]) -> None:
        training = self._loop.state() | {"identity": self._options | self._digests, "history": history}
        training["validation"] = self._validation
        save(self.path, self._loop.learner.model, self._loop.configuration, training=training)

    def restore(self) -> list[EpochResult]:
        """Puts the loop back where it was, and returns the history so far: none if there is no file."""
        if not self.path.exists():
            return []
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True)
            identity = content["training"]["identity"]
            history = content["training"]["history"]
        except Exception as error:  # each kind of damage raises its own kind
            raise DetrtError(
                f"{self.path} is damaged, or is not from detrt finetune. Delete it to start again."
            ) from error
        self._require_same_run(identity)
        self._loop.learner.model.load_state_dict(content["model"])
        self._loop.restore(content["training"])
        if content["training"].get("validation", self._validation) != self._validation:
            for epoch in history:
                epoch["other_validation"] = True
        log.info("Resuming after epoch %d.", len(history) - 1)
        return history

    def _require_same_run(self, saved: Mapping[str, Any]) -> None:
        defaults = {flag(name): value for name, value in asdict(TrainingOptions()).items()}
        saved = defaults | dict(saved)  # earlier releases had fewer options
        changes = [f"{name} was {saved[name]}" for name, now in self._options.items() if saved[name] != now]
        changes += [f"{name} differed" for name, now in self._digests.items() if saved.get(name) != now]
        if changes:
            cure = "Repeat its command, or delete it to start again."
            raise DetrtError(f"{self.path} is from another run: {', '.join(changes)}. {cure}")
