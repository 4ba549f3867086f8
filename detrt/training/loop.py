"""The training loop. Each epoch's randomness comes from the seed and its number, so a resumed run is the same run."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from detrt.core.background import in_background
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.training.data import Example, batches
from detrt.training.learner import Learner
from detrt.training.options import TrainingOptions

WARM_UP = 0.05  # of the steps
WEIGHT_DECAY = 1e-4
MAX_GRADIENT = 0.1  # its norm


@dataclass
class Loop:
    """A learner with its examples and its optimiser."""

    learner: Learner
    examples: Sequence[Example]
    plan: TrainingOptions
    device: str
    mixed: bool  # whether to compute in FP16, with a scaled loss
    configuration: Mapping[str, Any]  # what its checkpoints save beside the weights

    def __post_init__(self) -> None:
        self.learner.to(self.device)
        groups = self.learner.parameter_groups(self.plan.lr, self.plan.freeze_backbone)
        self._rates = [group["lr"] for group in groups]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        self._scaler = torch.amp.GradScaler(torch.device(self.device).type, enabled=self.mixed)
        loaded = self.learner.loaded
        self._manifest = loaded.manifest(loaded.resize.canvas_for(), self.plan.train_batch, max_detections=0)

    def state(self) -> dict[str, Any]:
        return {"optimiser": self._optimiser.state_dict(), "scaler": self._scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:  # it may have begun on another device
            self._scaler.load_state_dict(state["scaler"])

    def detect(self, examples: Sequence[Example]) -> list[Detections]:
        with closing(in_background(batches(examples, self._manifest, self.device))) as ready:
            return [found for batch in ready for found in self.learner.detect(batch)]

    def epoch(self, number: int) -> float:
        """Trains for epoch `number`, from 1, and returns its mean loss."""
        random = np.random.default_rng([self.plan.seed, number])
        torch.manual_seed(int(random.integers(2**62)))
        examples = [self.examples[index] for index in random.permutation(len(self.examples)).tolist()]
        flipped = ((random.random(len(examples)) < 0.5) & bool(self.plan.mirror)).tolist()
        steps = math.ceil(len(examples) / self.plan.train_batch)
        total = 0.0
        self.learner.train()
        with closing(in_background(batches(examples, self._manifest, self.device, flipped), depth=2)) as ready:
            for step, batch in enumerate(ready):
                with torch.autocast(torch.device(self.device).type, torch.float16, enabled=self.mixed):
                    loss = self.learner.loss(batch)
                total += loss.item()
                if not math.isfinite(total):
                    raise self._diverged(number)
                epochs_done = number - 1 + (step + 0.5) / steps
                self._step(loss, epochs_done / self.plan.epochs)
        if not all(parameter.isfinite().all() for parameter in self.learner.model.parameters()):
            raise self._diverged(number)
        return total / steps

    def _step(self, loss: torch.Tensor, progress: float) -> None:
        """As `progress` goes from 0 to 1, the rate rises in a line and then falls as a cosine."""
        warm_up = min(progress / WARM_UP, 1)
        decay = (1 + math.cos(math.pi * progress)) / 2
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * warm_up * decay
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimiser)
        torch.nn.utils.clip_grad_norm_(self.learner.model.parameters(), MAX_GRADIENT)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()

    def _diverged(self, number: int) -> DetrtError:
        return DetrtError(
            f"Training diverged in epoch {number}: it reached NaN or infinity. "
            f"Start again with a lower --lr than {self.plan.lr:g}{', or with --no-amp' if self.mixed else ''}."
        )
