"""Rounds a layer's weights to INT8 so that its output changes least, which is not each to its nearest."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detrt.calibration.network import Floats, Layer
from detrt.calibration.ranges import LEVELS

DAMPING = 0.01
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Rounded:
    """A layer's INT8 weights, which stand for `steps` times `scale`, and the bias that goes with them."""

    steps: NDArray[np.int8]  # in the weight's shape
    scale: Floats  # [out]
    bias: Floats  # [out]


def half_exact(scale: Floats | float) -> Floats:
    """The next FP16 value up, so that a scale is positive and the same in an FP16 graph."""
    return np.nextafter(np.asarray(scale, np.float16), np.float16(np.inf)).astype(np.float32)


def _compensated(columns: Floats, covariance: Floats) -> Floats:
    """Rounds [in, rows] one input channel at a time, and later ones make up for it (GPTQ, Frantar et al., 2023)."""
    order = np.argsort(-covariance.diagonal(), kind="stable")
    hessian = covariance[np.ix_(order, order)].astype(float)
    hessian[np.diag_indices(len(order))] += DAMPING * hessian.diagonal().mean() + 1e-12
    # With H = U Uᵀ and U upper triangular, column j's target moves by the earlier errors times U[:j, j] / U[j, j].
    upper = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
    exact = columns[order]
    steps = np.empty_like(exact)
    errors = np.empty_like(exact)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        stop = start + _COLUMNS_AT_ONCE
        targets = exact[start:stop] + feedback[start:stop, :start] @ errors[:start]
        for j, target in enumerate(targets, start):
            steps[j] = np.rint(target + feedback[j, start:j] @ errors[start:j]).clip(-LEVELS, LEVELS)
            errors[j] = exact[j] - steps[j]
    return steps[np.argsort(order)]


def round_layer(layer: Layer, mean: Floats, covariance: Floats | None) -> Rounded:
    """Rounds `layer`, given the mean and covariance of its input's channels. The bias takes up the mean error."""
    rows = len(layer.weight)
    scale = half_exact(np.abs(layer.weight).reshape(rows, -1).max(1) / LEVELS)
    exact = layer.weight / layer.per_output(scale)
    if covariance is None or layer.groups > 1:
        steps = np.rint(exact)
    else:
        # The covariance is a difference of FP32 sums, whose error grows with the mean and could leave it indefinite.
        covariance = covariance + np.float32(1e-6 * mean @ mean) * np.eye(len(mean), dtype=np.float32)
        by_input = exact.swapaxes(0, 1)
        columns = by_input.reshape(len(by_input), -1)  # each tap of a kernel is a row of its own
        steps = _compensated(columns, covariance).reshape(by_input.shape).swapaxes(0, 1)
    mean_error = ((exact - steps) * layer.per_input(mean)).reshape(rows, -1).sum(1) * scale
    return Rounded(steps.astype(np.int8, order="C"), scale, layer.bias + mean_error)
