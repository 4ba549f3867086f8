"""Three ways to choose where a tensor is clipped. Each takes a histogram of magnitudes and returns a bin count."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detrt.calibration.network import Floats

LEVELS = 127  # on each side of zero
BINS = 2048
PERCENTILE = 99.9999
_BINS_BETWEEN_LIMITS = 8  # of those that are tried

Histogram = NDArray[np.float64]


class ValueRange(NamedTuple):
    """The lowest and the highest value that a quantised tensor keeps. Zero is always among them."""

    low: float
    high: float


def percentile(histogram: Histogram) -> int:
    """The limit below which PERCENTILE of the values lie."""
    return int(np.searchsorted(histogram.cumsum(), histogram.sum() * PERCENTILE / 100)) + 1


def mse(histogram: Histogram) -> int:
    """The least sum of squared errors: a twelfth of a step squared inside the range, and the excess beyond it."""
    centres = np.arange(BINS) + 0.5
    limits = np.arange(_BINS_BETWEEN_LIMITS, BINS + 1, _BINS_BETWEEN_LIMITS)[:, None]
    rounding_errors = np.minimum((limits / LEVELS) ** 2 / 12, centres**2)
    clipping_errors = (centres - limits) ** 2
    errors = np.where(centres < limits, rounding_errors, clipping_errors)  # [limits, BINS]
    best = (errors @ histogram).argmin()
    return int(limits[best, 0])


def entropy(histogram: Histogram) -> int:
    """The least KL divergence from the clipped distribution to its rounded form (Migacz, 2017)."""
    return min(range(BINS, LEVELS, -_BINS_BETWEEN_LIMITS), key=lambda limit: _divergence(histogram, limit))


def _divergence(histogram: Histogram, limit: int) -> float:
    inside = histogram[:limit]
    clipped = inside.copy()
    clipped[-1] += histogram[limit:].sum()
    used = clipped > 0

    # Rounding spreads the count of each level evenly over those of its bins that are in use.
    level_of_bin = np.arange(limit) * (LEVELS + 1) // limit
    level_counts = np.bincount(level_of_bin, inside)
    used_bins = np.maximum(np.bincount(level_of_bin, used), 1)
    rounded = (level_counts / used_bins)[level_of_bin][used]

    p = clipped[used] / clipped.sum()
    q = np.maximum(rounded / max(rounded.sum(), 1), 1e-12)
    return float(p @ np.log(p / q))


METHODS: dict[str, Callable[[Histogram], int]] = {"mse": mse, "percentile": percentile, "entropy": entropy}


def choose_range(values: Floats, counts: NDArray[np.uint32], method: str) -> ValueRange:
    """The range for a tensor that held each of `values` as often as `counts` says, by one of METHODS."""
    if not len(values):
        return ValueRange(0.0, 1.0)
    largest = float(np.abs(values).max())
    histogram = np.histogram(np.abs(values), BINS, (0, largest), weights=counts.astype(float))[0]
    limit = largest * min(METHODS[method](histogram), BINS) / BINS
    lowest = float(values.min(initial=0))
    highest = float(values.max(initial=0))
    return ValueRange(max(lowest, -limit), min(highest, limit))
