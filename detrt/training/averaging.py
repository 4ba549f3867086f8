"""Copies of the weights that training changes: their running average, and those of the best epoch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

SPAN = 0.1  # the average spans about this share of the steps so far


class Weights:
    """The tensors of a model that training changes: parameters that learn, and running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.training:
                self.tensors += [layer.running_mean, layer.running_var]

    def copy(self, device: str | None = None) -> list[Tensor]:
        return [tensor.detach().to(device, copy=True) for tensor in self.tensors]

    @torch.no_grad()
    def load(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.tensors, values, strict=True):
            tensor.copy_(value)

    @contextmanager
    def replaced_by(self, values: Sequence[Tensor]) -> Iterator[None]:
        own = self.copy("cpu")
        self.load(values)
        try:
            yield
        finally:
            self.load(own)


class Average:
    """An exponential moving average whose memory grows with the run, so that it suits a run of any length."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.values = weights.copy()
        self.steps = 0

    @torch.no_grad()
    def update(self) -> None:
        share = 1 / (1 + SPAN * self.steps)
        for value, tensor in zip(self.values, self._weights.tensors, strict=True):
            value.lerp_(tensor, share)
        self.steps += 1

    def restore(self, values: Sequence[Tensor], steps: int) -> None:
        for own, value in zip(self.values, values, strict=True):
            own.copy_(value)
        self.steps = steps
