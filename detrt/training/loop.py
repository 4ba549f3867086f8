"""The training loop. Each epoch's randomness comes from the seed and its number, so a resumed run is the same run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from detrt.core.background import in_background
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.training.augmentation import Augmentation, TrainingView, whole, without_unsure
from detrt.training.averaging import Average, Weights
from detrt.training.data import ImageStore, batches
from detrt.training.examples import Example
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
    steps: int | None = None  # in an epoch; by default those of one pass over the examples

    def __post_init__(self) -> None:
        plan = self.plan
        self.learner.to(self.device)
        groups = self.learner.parameter_groups(plan.lr, plan.freeze_backbone)
        self._rates = [group["lr"] for group in groups]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        self._scaler = torch.amp.GradScaler(torch.device(self.device).type, enabled=self.mixed)
        self._rule = self.learner.loaded.resize
        self._augmentation = Augmentation(self._rule, bool(plan.mirror), plan.jitter, plan.crop)
        self._images = ImageStore()
        self.learner.train()
        self.weights = Weights(self.learner.model)
        self._average = Average(self.weights) if plan.average else None
        self.best: list[torch.Tensor] = []  # the weights of the best epoch so far
        self.steps_taken = 0

    def state(self) -> dict[str, Any]:
        return {
            "optimiser": self._optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
            "average": self._average.values if self._average else [],
            "best": self.best,
            "steps": self.steps_taken,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Earlier releases saved only the optimiser and the scaler."""
        self._optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:  # it may have begun on another device
            self._scaler.load_state_dict(state["scaler"])
        self.best = state.get("best", [])
        self.steps_taken = state.get("steps", 0)
        if self._average and state.get("average"):
            self._average.restore(state["average"], self.steps_taken)

    def averaged(self) -> AbstractContextManager[None]:
        """In this block, the model has the weights that are validated and kept."""
        return self.weights.replaced_by(self._average.values) if self._average else nullcontext()

    def detect(self, examples: Sequence[Example]) -> list[Detections]:
        views = (whole(example, self._images.read(example.path), self._rule) for example in examples)
        size = 1 if self.plan.crop else self.plan.train_batch  # a batch of whole frames may not fit where crops do
        with closing(in_background(batches(views, size, self.device))) as ready:
            return [found for batch in ready for found in self.learner.detect(batch)]

    def _views(self, random: np.random.Generator) -> Iterator[TrainingView]:
        """Pass after pass over the examples."""
        while True:
            for index in random.permutation(len(self.examples)).tolist():
                example = self.examples[index]
                view = self._augmentation.view(example, self._images.read(example.path), random)
                is_painted = len(example.unsure) and not self.learner.ignores_unsure
                yield without_unsure(view) if is_painted else view

    def epoch(self, number: int, seconds: float = math.inf) -> float:
        """Trains for epoch `number`, from 1, and returns its mean loss. After `seconds` it is cut short."""
        random = np.random.default_rng([self.plan.seed, number])
        torch.manual_seed(int(random.integers(2**62)))
        size = self.plan.train_batch
        count = self.steps * size if self.steps else len(self.examples)
        steps = math.ceil(count / size)
        losses = []
        pace = Pace(0)
        self.learner.train()
        with closing(in_background(batches(islice(self._views(random), count), size, self.device), depth=2)) as ready:
            for step, batch in enumerate(ready):
                with torch.autocast(torch.device(self.device).type, torch.float16, enabled=self.mixed):
                    loss = self.learner.loss(batch)
                losses.append(loss.item())
                if not math.isfinite(losses[-1]):
                    raise self._diverged(number)
                share_of_time = min(pace.elapsed / seconds, 1)
                epochs_done = number - 1 + max((step + 0.5) / steps, share_of_time)
                self._step(loss, epochs_done / self.plan.epochs)
                if pace.elapsed >= seconds:
                    break
        if not all(parameter.isfinite().all() for parameter in self.learner.model.parameters()):
            raise self._diverged(number)
        return sum(losses) / len(losses)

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
        self.steps_taken += 1
        if self._average:
            self._average.update()

    def _diverged(self, number: int) -> DetrtError:
        return DetrtError(
            f"Training diverged in epoch {number}: it reached NaN or infinity. "
            f"Start again with a lower --lr than {self.plan.lr:g}{', or with --no-amp' if self.mixed else ''}."
        )
