"""Three ways to choose where a tensor is clipped. Each takes a histogram of magnitudes and returns a bin count."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from detrt.calibration.network import Floats

LEVELS = 127  # on each side of zero
BINS = 2048
PERCENTILE = 99.9999

Histogram = NDArray[np.float64]


def percentile(histogram: Histogram) -> int:
    return int(np.searchsorted(histogram.cumsum(), histogram.sum() * PERCENTILE / 100)) + 1


def mse(histogram: Histogram) -> int:
    """The least sum of squared errors: a twelfth of a step squared inside the range, and the excess beyond it."""
    centres, limits = np.arange(BINS) + 0.5, np.arange(8, BINS + 1, 8)[:, None]
    inside = np.minimum((limits / LEVELS) ** 2 / 12, centres**2)
    return int(limits[(np.where(centres < limits, inside, (centres - limits) ** 2) @ histogram).argmin(), 0])


def entropy(histogram: Histogram) -> int:
    """The least KL divergence from the clipped distribution to its rounded form (Migacz, 2017)."""

    def divergence(limit: int) -> float:
        kept, clipped = histogram[:limit], histogram[:limit].copy()
        clipped[-1] += histogram[limit:].sum()
        level, used = np.arange(limit) * (LEVELS + 1) // limit, clipped > 0
        rounded = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level][used]
        p, q = clipped[used] / clipped.sum(), np.maximum(rounded / max(rounded.sum(), 1), 1e-12)
        return float(p @ np.log(p / q))

    return min(range(BINS, LEVELS, -8), key=divergence)


METHODS: dict[str, Callable[[Histogram], int]] = {"mse": mse, "percentile": percentile, "entropy": entropy}


def choose_range(values: Floats, counts: NDArray[np.uint32], method: str) -> tuple[float, float]:
    """The lowest and the highest value to keep. Zero is always among them."""
    if not len(values):
        return 0.0, 1.0
    largest = float(np.abs(values).max())
    histogram = np.histogram(np.abs(values), BINS, (0, largest), weights=counts.astype(float))[0]
    limit = largest * min(METHODS[method](histogram), BINS) / BINS
    return max(float(values.min(initial=0)), -limit), min(float(values.max(initial=0)), limit)
