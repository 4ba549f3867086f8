"""Measures each lever alone, predicts their combinations from that, and measures those nearest the goal."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from detrt.core.detections import Detections
from detrt.core.options import as_flags
from detrt.tuning.estimates import Estimate, smoothed
from detrt.tuning.levers import INT8, SIZE, Ladders, Levers, UnusableError, in_order

log = logging.getLogger(__name__)

T = TypeVar("T")

_SPACING = 0.96  # a combination is worth measuring if it costs at most this share of the one before
_BUDGET_FOR_BASE = 1 / 3  # the share of the budget for the variant on which further levers are measured
_BUDGET_FOR_INT8 = 1 / 2  # if INT8 loses more than this share, its most sensitive layers are tried in float
_SHARE_IN_FLOAT = 0.06  # of the multiply-adds, in that trial


class OutOfTimeError(Exception):
    """The time for this part of the search is over."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One variant of the model, measured."""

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


class TrialRunner(Protocol):
    def measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        """May raise OutOfTimeError or UnusableError. Finalists have more time, and are timed if any trial can be."""

    def loss(self, trial: Trial, reference: Trial) -> Estimate:
        """The AP that `trial` is thought to lose against `reference`."""


@dataclass(frozen=True)
class Effect:
    """What some levers do to the loss and the cost: measured for one setting, and predicted for a sum of them."""

    levers: Levers
    estimate: Estimate = field(default_factory=Estimate)
    cost: float = 1.0  # as a share of the cost without them
    timed: float | None = None  # the share of the time, if this setting was timed

    def __add__(self, other: "Effect") -> "Effect":
        levers = in_order({**self.levers, **other.levers})
        return Effect(levers, self.estimate + other.estimate, self.cost * other.cost)


def pareto_front(items: Iterable[T], cost: Callable[[T], float], loss: Callable[[T], float]) -> list[T]:
    """The items that no other beats at both cost and loss, from the slowest to the fastest."""
    front = []
    least_loss = math.inf
    for item in sorted(items, key=lambda item: (cost(item), loss(item))):
        if loss(item) < least_loss:
            front.append(item)
            least_loss = loss(item)
    return front[::-1]


def find_crossing(count: int, guess: int, is_past: Callable[[int], bool]) -> None:
    """Asks `is_past` of indices until it has seen where the answer turns true. Index 0 is taken to be short of that.

    It goes from `guess` in doubling strides until it has an index on each side, and then bisects.
    """
    last_short = 0
    first_past = count
    index = guess
    stride = 1
    while first_past - last_short > 1:
        index = min(max(index, last_short + 1), first_past - 1)
        if is_past(index):
            first_past = index
            index -= stride
        else:
            last_short = index
            index += stride
        has_both_sides = last_short > 0 and first_past < count
        if has_both_sides:
            index = (last_short + first_past) // 2
        stride *= 2


class Search:
    """Looks for the fastest variant within `max_drop`.

    With `max_ms`, it looks for the least loss within that time, and `max_drop` is only a scale.
    """

    def __init__(self, runner: TrialRunner, original: Trial, max_drop: float, max_ms: float | None = None) -> None:
        self._runner = runner
        self._max_drop = max_drop
        self._max_ms = max_ms
        self.original = original
        self.trials = [original]
        self.effects: dict[str, list[Effect]] = {}  # by ladder, from the slowest setting to the fastest; smoothed
        self.bases: dict[str, Trial] = {}  # by ladder: the variant that it was first measured on
        self.cut_short = False
        self._base = original  # the variant on top of which settings are now measured
        self._measured_effects: dict[str, list[Effect]] = {}  # as `effects`, before smoothing
        self._only_resized: dict[float | None, Trial] = {None: original}  # by short side

    def run(self, heads: Ladders, trunk: Ladders) -> None:
        try:
            self._measure_single_levers(heads, trunk)
        except OutOfTimeError:
            self.cut_short = True
        try:
            self._measure_combinations()  # they have time of their own
        except OutOfTimeError:
            self.cut_short = True

    def estimate(self, trial: Trial) -> Estimate:
        """The AP that a trial loses against the original.

        Another input size changes every detection, so its noise would drown all else. Its loss is read from its
        smoothed ladder, and the other levers are judged against the plain model of that size.
        """
        side = trial.levers.get("short_side")
        by_size = {effect.levers["short_side"]: effect.estimate for effect in self.effects.get(SIZE, [])}
        of_size = Estimate() if side is None else by_size[side]
        of_the_rest = self._runner.loss(trial, self._only_resized[side])
        return of_size + replace(of_the_rest, loss=max(of_the_rest.loss, 0.0))

    @property
    def front(self) -> list[Trial]:
        """The Pareto front of the trials whose cost is in the same unit as the original's."""
        comparable = [trial for trial in self.trials if (trial.ms is None) == (self.original.ms is None)]
        return pareto_front(comparable, lambda trial: trial.cost, lambda trial: self.estimate(trial).cautious)

    @property
    def candidates(self) -> list[Trial]:
        """The trials of the front that meet the goal, the best first."""
        if self._max_ms is not None:
            return [trial for trial in self.front if trial.cost <= self._max_ms]
        within = [trial for trial in reversed(self.front) if self.estimate(trial).cautious <= self._max_drop]
        if self.original not in within:
            within.append(self.original)  # the others may prove slower when they are timed again
        return within

    def _measure_single_levers(self, heads: Ladders, trunk: Ladders) -> None:
        first_ladders = INT8, SIZE
        for title in first_ladders:
            self._measure_ladder(title, trunk.get(title, []))
        self._choose_base()
        if heads:
            self._measure_ladders_together(heads)
            self._choose_base()
        for title, ladder in trunk.items():
            if title not in first_ladders:
                self._measure_ladder(title, ladder)
        self._measure_partial_int8()

    def _measure_ladder(self, title: str, ladder: Sequence[Levers]) -> None:
        """Goes as far as the first setting that is clearly beyond the budget."""
        for setting in ladder:
            try:
                self._measure_settings({title: [setting]})
            except UnusableError as error:
                log.info("  Left out: %s", error)
                return
            strongest = self.effects[title][-1].estimate
            is_beyond_budget = strongest.loss - strongest.error > self._max_drop
            if is_beyond_budget and not self._needs_more_speed():
                return

    def _needs_more_speed(self) -> bool:
        """Whether the fastest combination so far leaves the search too little room below a latency."""
        if self._max_ms is None:
            return False
        return self.original.cost * self._predicted_front()[-1].cost > self._max_ms / 2

    def _measure_ladders_together(self, ladders: Ladders) -> None:
        """Runs all their settings at once, which shares the trunk's work. If one is unusable, each goes alone."""
        try:
            self._measure_settings(ladders)
        except UnusableError:
            for title, ladder in ladders.items():
                self._measure_ladder(title, ladder)

    def _measure_partial_int8(self) -> None:
        share = max(trial.int8_share for trial in self.trials)
        if share <= 2 * _SHARE_IN_FLOAT:
            return
        if self.effects[INT8][0].estimate.loss > _BUDGET_FOR_INT8 * self._max_drop:
            self._measure_ladder(INT8, [{"int8_share": round(share - _SHARE_IN_FLOAT, 2)}])

    def _choose_base(self) -> None:
        """Takes a variant near the likely choice. It is quicker to run, and leaves the next lever only what is left."""
        harmless = [
            effect
            for effect in self._predicted_front(without=INT8)
            if effect.estimate.loss <= _BUDGET_FOR_BASE * self._max_drop and effect.estimate.cautious <= self._max_drop
        ]
        levers = harmless[-1].levers
        try:
            self._base = self._measure([levers])[0] if levers else self.original
        except UnusableError as error:
            log.warning("Left out: %s", error)

    def _measure_settings(self, ladders: Ladders) -> None:
        """Measures each setting on top of the base, and records its effect."""
        settings = [(title, setting) for title, ladder in ladders.items() for setting in ladder]
        trials = self._measure([{**self._base.levers, **setting} for _, setting in settings])
        for (title, setting), trial in zip(settings, trials, strict=True):
            self._record_effect(title, setting, trial)
        for trial in trials:
            self._log(trial)

    def _record_effect(self, title: str, setting: Levers, trial: Trial) -> None:
        base = self._base
        self.bases.setdefault(title, base)
        if title == SIZE:
            self._only_resized[setting["short_side"]] = trial
        timed = trial.ms / base.ms if trial.ms and base.ms else None
        # Only INT8 goes by the clock, which is too coarse for a few percent.
        cost = timed if timed and title == INT8 else trial.work / base.work
        measured = self._measured_effects.setdefault(title, [])
        measured.append(Effect(setting, self._runner.loss(trial, base), cost, timed))
        measured.sort(key=lambda effect: -effect.cost)
        self.effects[title] = _smoothed_effects(measured)

    def _predicted_front(self, without: str | None = None) -> list[Effect]:
        """The Pareto front of all combinations, if losses add up and costs multiply."""
        front = [Effect({})]
        for title, effects in self.effects.items():
            if title != without:
                sums = [combination + effect for combination in front for effect in effects]
                front = pareto_front(front + sums, lambda each: each.cost, lambda each: each.estimate.cautious)
        return front

    def _measure_combinations(self) -> None:
        """Measures along the predicted front, around the place where it really crosses the goal."""
        combinations = [Effect({})]
        for effect in self._predicted_front():
            if effect.cost <= _SPACING * combinations[-1].cost:
                combinations.append(effect)

        def measures_past_goal(index: int) -> bool:
            try:
                (trial,) = self._measure([combinations[index].levers], finalists=True)
            except UnusableError as error:
                log.warning("Left out: %s", error)
                return True
            self._log(trial)
            return self._is_past_goal(self.estimate(trial), trial.cost)

        short = [each for each in combinations if not self._is_past_goal(each.estimate, each.cost * self.original.cost)]
        # The likely choice is the last within a budget of AP, or the first within a latency.
        guess = len(short) - 1 if self._max_ms is None else len(short)
        find_crossing(len(combinations), guess, measures_past_goal)

    def _is_past_goal(self, estimate: Estimate, cost: float) -> bool:
        """Whether there is no use in going on to faster variants."""
        if self._max_ms is None:
            return estimate.cautious > self._max_drop
        return cost <= self._max_ms

    def _measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        trials = self._runner.measure([in_order(levers) for levers in variants], finalists=finalists)
        self.trials += [trial for trial in trials if trial not in self.trials]
        return trials

    def _log(self, trial: Trial) -> None:
        speed_up = self.original.work / trial.work if trial.ms is None else self.original.cost / trial.ms
        log.info("  %s: %.2fx, and %s AP lost", as_flags(trial.levers), speed_up, self.estimate(trial))


def _smoothed_effects(measured: Sequence[Effect]) -> list[Effect]:
    """With losses that never fall along the ladder. A seeming gain counts as no loss."""
    estimates = smoothed([effect.estimate for effect in measured])
    losses = itertools.accumulate((max(estimate.loss, 0.0) for estimate in estimates), max)
    return [
        replace(effect, estimate=Estimate(loss, estimate.error))
        for effect, loss, estimate in zip(measured, losses, estimates, strict=True)
    ]
