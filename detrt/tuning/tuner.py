"""A whole tuning: the search within its time, the choice, and the verdict on that."""

import logging
import math
from dataclasses import dataclass

from detrt.evaluation.verdict import Baseline, Frames, Judgement
from detrt.tuning.levers import Ladders, UnusableError
from detrt.tuning.options import Goal
from detrt.tuning.results import SpeedResult
from detrt.tuning.search import Search, Trial
from detrt.tuning.trials import Trials, TunableModel

log = logging.getLogger(__name__)

_FINAL_TIMING_ROUNDS = 3


@dataclass(frozen=True)
class ChosenVariant:
    trial: Trial
    speed: SpeedResult
    judgement: Judgement


class Tuner:
    """Runs the original on the `held_out` frames at once, so that too few of them are refused before the search."""

    def __init__(self, model: TunableModel, trials: Trials, held_out: Frames, goal: Goal) -> None:
        self._trials = trials
        self._goal = goal
        self._max_drop = None if goal.max_latency else goal.budget
        trials.baseline.require_enough(goal.budget)
        self._baseline = Baseline.of(model.path, model.manifest.labels, held_out)
        if self._max_drop is not None:
            self._baseline.require_enough(self._max_drop)
        self.search = Search(trials, trials.original, goal.budget, goal.max_latency)

    def run(self, heads: Ladders, trunk: Ladders, seconds: float) -> ChosenVariant | None:
        """None if no variant holds the latency."""
        seconds_for_verdict = self._trials.original_seconds
        self._trials.allow(seconds - seconds_for_verdict)
        self.search.run(heads, trunk)
        self._trials.allow(math.inf)
        for trial in self.search.candidates:
            speed = self._confirmed_speed(trial)
            if speed:
                judgement = self._baseline.judge_model(self._trials.file(trial.levers), self._max_drop)
                return ChosenVariant(trial, speed, judgement)
        return None

    def _confirmed_speed(self, trial: Trial) -> SpeedResult | None:
        """Times it again, since the best of many timings is partly luck. None if it then proves too slow."""
        if trial.ms is None:
            return SpeedResult(original_ms=None, ms=None, speed_up=self._trials.original.work / trial.work)
        try:
            timing = self._trials.time(trial.levers, _FINAL_TIMING_ROUNDS)
        except UnusableError as error:
            log.warning("Left out: %s", error)
            return None
        if timing.variant_ms > (self._goal.max_latency or timing.original_ms):
            return None
        speed_up = timing.original_ms / timing.variant_ms
        return SpeedResult(original_ms=timing.original_ms, ms=timing.variant_ms, speed_up=speed_up)
