"""The estimate of a variant's loss that the search chooses by. It is steadier than plain AP on few frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from detrt.core.detections import Detections
from detrt.evaluation.precision import Difference, Scored, difference
from detrt.evaluation.verdict import change_by_drift
from detrt.tuning.estimates import Estimate

_RESAMPLES = 200
_STANDARD_ERRORS_IN_INTERVAL = 3.92
_UNSEEN_BY_DRIFT = 0.2  # AP: drift all but ignores detections with low scores


@dataclass(frozen=True)
class Detected:
    found: Sequence[Detections]
    scored: Scored | None  # if there are labels


def estimated_loss(candidate: Detected, reference: Detected) -> Estimate:
    by_drift = _as_loss(change_by_drift(candidate.found, reference.found))
    if candidate.scored is None or reference.scored is None:
        return by_drift
    by_ap = _as_loss(difference(candidate.scored, reference.scored, weighted=True, resamples=_RESAMPLES))
    return steadied_by_drift(by_ap, by_drift.loss)


def steadied_by_drift(by_ap: Estimate, drift_loss: float) -> Estimate:
    """The mean of the two losses, each weighted by its precision.

    AP is fair, but noisy. Drift is steady, but overrates a model that is merely different, as at another input size.
    So its error is taken to be its own size, and more if it is further than that from the AP. It thus counts only
    while it is small, and moves the loss by one standard error at most.
    """
    gap = drift_loss - by_ap.loss
    ap_variance = by_ap.error**2
    drift_variance = max((drift_loss + _UNSEEN_BY_DRIFT) ** 2, gap**2 - ap_variance)
    drift_weight = ap_variance / (ap_variance + drift_variance)
    error = min(by_ap.error, math.sqrt(drift_variance))  # both come from the same frames: no surer than the better
    return Estimate(by_ap.loss + drift_weight * gap, error)


def _as_loss(change: Difference) -> Estimate:
    loss = 0.0 - change.ap  # from 0.0, so that no loss is not shown as -0.00
    return Estimate(loss, (change.high - change.low) / _STANDARD_ERRORS_IN_INTERVAL)
