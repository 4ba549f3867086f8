"""Measures each lever alone, predicts their combinations from that, and measures those nearest the goal."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from detrt.core.detections import Detections
from detrt.tuning.estimates import Estimate, smoothed
from detrt.tuning.levers import INT8, SIZE, Ladders, Levers, UnusableError, as_flags, in_order

log = logging.getLogger(__name__)

_SPACING = 0.96  # the least step in cost between two combinations that are both worth measuring
_INTERPLAY = 0.5  # of the sum of some levers' losses: how far their loss together may lie from it
_BASE_SHARE = 1 / 3  # of the budget, for the variant on which further levers are measured
_INT8_SHARE = 1 / 2  # of the budget: if INT8 loses more, its most sensitive layers are tried in float
_IN_FLOAT = 0.06  # of the multiply-adds


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Trial:
    levers: Levers
    macs: int
    int8_share: float
    ms: float | None  # None if it was not timed
    found: list[Detections] = field(repr=False)

    @property
    def work(self) -> float:
        """Multiply-adds, with those in INT8 counted half."""
        return self.macs * (1 - self.int8_share / 2)

    @property
    def cost(self) -> float:
        return self.work if self.ms is None else self.ms


class Laboratory(Protocol):
    def measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        """May raise OutOfTimeError or UnusableError. Finalists have more time, and are timed if any trial can be."""

    def loss(self, trial: Trial, reference: Trial) -> Estimate:
        """The AP that it is thought to lose."""


@dataclass(frozen=True)
class Step:
    """What some levers do to the loss and the cost: measured for one rung, and predicted for a sum of them."""

    levers: Levers
    estimate: Estimate = field(default_factory=Estimate)
    cost: float = 1.0  # as a share
    timed: float | None = None  # the share of the time, if this rung was timed

    def __add__(self, other: "Step") -> "Step":
        return Step(in_order({**self.levers, **other.levers}), self.estimate + other.estimate, self.cost * other.cost)


T = TypeVar("T")


def front(points: Iterable[tuple[float, float, T]]) -> list[T]:
    """Of (cost, loss, item), those that nothing beats at both, the dearest first."""
    items, least = list[T](), math.inf
    for _, loss, item in sorted(points, key=lambda point: point[:2]):
        if loss < least:
            items, least = [item, *items], loss
    return items


class Search:
    def __init__(self, lab: Laboratory, original: Trial, max_drop: float, max_ms: float | None = None) -> None:
        """With `max_ms`, the goal is the least loss within it, and `max_drop` is only a scale."""
        self._lab, self.original, self._max_drop, self._max_ms = lab, original, max_drop, max_ms
        self.trials = [original]
        self.steps: dict[str, list[Step]] = {}  # by ladder, the dearest first, and smoothed
        self.bases: dict[str, Trial] = {}  # that each ladder was first measured on
        self.cut_short = False
        self._base, self._raw = original, dict[str, list[Step]]()
        self._sized: dict[float | None, Trial] = {None: original}  # those with no other lever, by short side

    def run(self, heads: Ladders, trunk: Ladders) -> None:
        for stage in lambda: self._alone(heads, trunk), self._combined:
            try:
                stage()
            except OutOfTimeError:
                self.cut_short = True

    def estimate(self, trial: Trial) -> Estimate:
        """Another input size changes every detection, so its noise would drown all else. Its loss is read from its
        ladder's curve, and the other levers are judged against the plain model of that size.
        """
        parts = {
            title: step.estimate
            for title, steps in self.steps.items()
            for step in steps
            if step.levers.items() <= trial.levers.items()
        }
        size, added = parts.pop(SIZE, Estimate()), sum(parts.values(), Estimate())
        rest = self._lab.loss(trial, self._sized[trial.levers.get("short_side")])
        rest = rest.pooled(added + Estimate(0, _INTERPLAY * added.loss))
        return size + replace(rest, loss=max(rest.loss, 0.0))

    @property
    def front(self) -> list[Trial]:
        comparable = [trial for trial in self.trials if (trial.ms is None) == (self.original.ms is None)]
        return front((trial.cost, self.estimate(trial).cautious, trial) for trial in comparable)

    @property
    def candidates(self) -> list[Trial]:
        """Those of the front that meet the goal, the best first."""
        if self._max_ms is None:
            within = [trial for trial in reversed(self.front) if self.estimate(trial).cautious <= self._max_drop]
            return list(dict.fromkeys([*within, self.original]))  # the others may prove slower when timed again
        return [trial for trial in self.front if trial.cost <= self._max_ms]

    def _measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        trials = self._lab.measure([in_order(levers) for levers in variants], finalists=finalists)
        self.trials += [trial for trial in trials if trial not in self.trials]
        return trials

    def _log(self, trial: Trial) -> None:
        speed_up = self.original.work / trial.work if trial.ms is None else self.original.cost / trial.ms
        log.info("  %s: %.2fx, and %s AP lost", as_flags(trial.levers), speed_up, self.estimate(trial))

    def _try(self, rungs: Sequence[tuple[str, Levers]]) -> list[Trial]:
        """Each on top of the base. Only INT8 goes by the clock: that is too coarse for a few percent."""
        base = self._base
        trials = self._measure([{**base.levers, **rung} for _, rung in rungs])
        for (title, rung), trial in zip(rungs, trials, strict=True):
            timed = trial.ms / base.ms if trial.ms and base.ms else None
            cost = timed if timed and title == INT8 else trial.work / base.work
            self.bases.setdefault(title, base)
            self._note(title, Step(rung, self._lab.loss(trial, base), cost, timed))
            if title == SIZE:
                self._sized[rung["short_side"]] = trial
        for trial in trials:
            self._log(trial)
        return trials

    def _note(self, title: str, step: Step) -> None:
        steps = self._raw[title] = sorted([*self._raw.get(title, []), step], key=lambda step: -step.cost)
        estimates = smoothed([step.estimate for step in steps])
        losses = itertools.accumulate((max(each.loss, 0.0) for each in estimates), max)  # a seeming gain is not spent
        rows = zip(steps, losses, estimates, strict=True)
        self.steps[title] = [replace(step, estimate=Estimate(loss, each.error)) for step, loss, each in rows]

    def _descend(self, title: str, ladder: Sequence[Levers]) -> None:
        """As far as the first rung that is clearly beyond the budget."""
        for rung in ladder:
            try:
                self._try([(title, rung)])
            except UnusableError as error:
                log.info("  Left out: %s", error)
                return
            last = self.steps[title][-1].estimate
            needed = self._max_ms and self.original.cost * self._predicted()[-1].cost > self._max_ms / 2
            if last.loss - last.error > self._max_drop and not needed:
                return

    def _rebase(self) -> None:
        """Onto a variant near the likely choice. It is quicker to run, and leaves the next lever only what is left."""
        harmless = [
            step
            for step in self._predicted(INT8)
            if step.estimate.loss <= _BASE_SHARE * self._max_drop and step.estimate.cautious <= self._max_drop
        ]
        try:
            (self._base,) = self._measure([harmless[-1].levers]) if harmless[-1].levers else [self.original]
        except UnusableError as error:
            log.warning("Left out: %s", error)

    def _try_together(self, ladders: Ladders) -> None:
        """All their rungs at once, which shares the trunk's work. If one is unusable, each ladder goes alone."""
        try:
            self._try([(title, rung) for title, ladder in ladders.items() for rung in ladder])
        except UnusableError:
            for title, ladder in ladders.items():
                self._descend(title, ladder)

    def _alone(self, heads: Ladders, trunk: Ladders) -> None:
        for title in INT8, SIZE:
            self._descend(title, trunk.get(title, []))
        self._rebase()
        if heads:
            self._try_together(heads)
            self._rebase()
        for title in (title for title in trunk if title not in (INT8, SIZE)):
            self._descend(title, trunk[title])
        share = max(trial.int8_share for trial in self.trials)
        if share > 2 * _IN_FLOAT and self.steps[INT8][0].estimate.loss > _INT8_SHARE * self._max_drop:
            self._descend(INT8, [{"int8_share": round(share - _IN_FLOAT, 2)}])

    def _predicted(self, without: str | None = None) -> list[Step]:
        best = [Step({})]
        for steps in (steps for title, steps in self.steps.items() if title != without):
            sums = [*best, *(one + other for one in best for other in steps)]
            best = front((step.cost, step.estimate.cautious, step) for step in sums)
        return best

    def _too_far(self, estimate: Estimate, cost: float) -> bool:
        return estimate.cautious > self._max_drop if self._max_ms is None else cost <= self._max_ms

    def _combined(self) -> None:
        """Finds where the predicted front really crosses the goal: by widening steps from the guess, then by halves."""
        chain = [Step({})]
        for step in self._predicted():
            chain += [step] if step.cost <= _SPACING * chain[-1].cost else []
        near, far, stride = 0, len(chain), 1  # the last that is known to be short of the goal, and the first past it
        at = sum(not self._too_far(step.estimate, step.cost * self.original.cost) for step in chain)
        at -= not self._max_ms
        while far - near > 1:
            at = min(max(at, near + 1), far - 1)
            try:
                (trial,) = self._measure([chain[at].levers], finalists=True)
                self._log(trial)
                past = self._too_far(self.estimate(trial), trial.cost)
            except UnusableError as error:
                log.warning("Left out: %s", error)
                past = True
            near, far = (near, at) if past else (at, far)
            at = (near + far) // 2 if near and far < len(chain) else at + (-stride if past else stride)
            stride *= 2
