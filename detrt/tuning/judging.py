"""How much AP a variant loses: a steady estimate to choose by, and a plain measurement to report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from detrt.core.detections import Detections
from detrt.core.matching import DRIFT_AT_ONE_AP, Verdict, drift_terms
from detrt.evaluation.gate import MIN_DETECTIONS, Gate
from detrt.evaluation.precision import RESAMPLES, Difference, Scored, difference
from detrt.tuning.estimates import Estimate

_SEARCH_RESAMPLES = 200
_STANDARD_ERRORS_IN_INTERVAL = 3.92
_UNSEEN_BY_DRIFT = 0.2  # AP: drift all but ignores detections with low scores


@dataclass(frozen=True)
class Detected:
    found: Sequence[Detections]
    scored: Scored | None  # if there are labels


def _by_drift(candidate: Detected, reference: Detected) -> Difference:
    """The change in AP that the drift corresponds to, with a bootstrap over the frames."""
    terms = np.array([drift_terms(*pair) for pair in zip(reference.found, candidate.found, strict=True)])
    draws = np.random.default_rng(0).multinomial(len(terms), np.full(len(terms), 1 / len(terms)), RESAMPLES)
    lost, total = (np.vstack([np.ones(len(terms)), draws]) @ terms).T
    changes = 0.0 - (lost / np.maximum(total, 1e-9) / DRIFT_AT_ONE_AP) ** 2
    return Difference(float(changes[0]), *np.percentile(changes[1:], [2.5, 97.5]).tolist())


def _as_loss(change: Difference) -> Estimate:
    return Estimate(0.0 - change.ap, (change.high - change.low) / _STANDARD_ERRORS_IN_INTERVAL)


def estimated_loss(candidate: Detected, reference: Detected) -> Estimate:
    """AP is fair, but noisy. Drift is steady, but overrates a model that is merely different, as at another input
    size. So beside labels it is a guess that may be out by its own size, and counts only while it is small.
    """
    drift = _as_loss(_by_drift(candidate, reference))
    if not (candidate.scored and reference.scored):
        return drift
    labelled = _as_loss(difference(candidate.scored, reference.scored, weighted=True, resamples=_SEARCH_RESAMPLES))
    return labelled.pooled(Estimate(drift.loss, drift.loss + _UNSEEN_BY_DRIFT))


@dataclass(frozen=True)
class Finding:
    by: Literal["ap", "drift"]
    frames: int
    change: Difference
    verdict: Verdict | None  # None if there was no budget
    text: str


def held_out(gate: Gate, found: Sequence[Detections], max_drop: float | None) -> Finding:
    """On the frames of `gate`, which must have played no part in the choice."""
    candidate, original = Detected(found, gate.score(found)), Detected(gate.expected, gate.scored)
    labelled = candidate.scored and original.scored and difference(candidate.scored, original.scored)
    change = labelled or _by_drift(candidate, original)
    text = (
        f"{change} on {len(found)} frames that the search never saw{'' if labelled else ', as estimated from drift'}."
    )
    verdict: Verdict | None = None
    if max_drop is not None:
        enough = gate.confident >= MIN_DETECTIONS
        if enough and change.low >= -max_drop:
            verdict, text = "passed", f"{text} That is within the budget of {max_drop:g}."
        elif enough and change.high < -max_drop:
            verdict, text = "failed", f"{text} That is beyond the budget of {max_drop:g}."
        else:
            verdict = "inconclusive"
            side = "over" if change.ap < -max_drop else "within"
            text += (
                f" That is {side} the budget of {max_drop:g}, but on too little data for a verdict. To be sure, "
                "give more data or raise --frames, or run detrt eval --against the original on other frames."
            )
    return Finding("ap" if labelled else "drift", len(found), change, verdict, text)
