"""Losses of AP that are known only to a standard error, and the curve that steadies those of one lever."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MARGIN = 0.5  # standard errors. The best of many noisy measurements flatters, so one must fit with this to spare
_ROUGHNESS = 0.25  # the share of a setting's loss by which it may truly lie off the curve
_TINY = 1e-9


@dataclass(frozen=True)
class Estimate:
    loss: float = 0.0  # in AP
    error: float = 0.0  # its standard error

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.loss + other.loss, math.hypot(self.error, other.error))

    def __str__(self) -> str:
        return f"{self.loss:.2f} +/- {self.error:.2f}"

    @property
    def cautious(self) -> float:
        """The loss that must fit the budget."""
        return self.loss + _MARGIN * self.error


def smoothed(measured: Sequence[Estimate]) -> list[Estimate]:
    """The losses at a lever's ever stronger settings, drawn towards a smooth curve as far as their errors allow.

    This is Gaussian process regression. The curve is a linear plus a cubic term, and starts from no loss.
    """
    losses = np.array([each.loss for each in measured])
    errors = np.array([each.error for each in measured])

    strengths = np.arange(1, len(measured) + 1) / len(measured)
    terms = np.column_stack([strengths, strengths**3])
    largest_square = (losses**2 + errors**2).max()
    prior = largest_square * terms @ terms.T + np.diag((_ROUGHNESS * losses) ** 2 + _TINY)

    # Half of each variance is the luck of the model that all were compared with, and is common to them.
    noise = (np.diag(errors**2) + np.outer(errors, errors)) / 2

    noise_share = np.linalg.solve(prior + noise, noise).T
    means = losses - noise_share @ losses
    variances = (noise - noise_share @ noise).diagonal().clip(0)
    return [Estimate(float(mean), math.sqrt(variance)) for mean, variance in zip(means, variances, strict=True)]
