"""The search, on variants whose losses and times are known."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest

from detrt.families.faster_rcnn.levers import rpn_ladders
from detrt.tuning.estimates import Estimate, smoothed
from detrt.tuning.levers import head_ladders, scaled_canvas, trunk_ladders
from detrt.tuning.search import OutOfTimeError, Search, Trial

HEADS = head_ladders(rpn_ladders(candidates=1000, proposals=1000, levels=5, given={}), 256)
TRUNK = trunk_ladders(800, (1088, 800))


class KnownTrials:
    def __init__(self, interaction=1.0, trials=math.inf, int8=0.5, clash=0, error=0):
        self.interaction, self.left, self.int8, self.seen = interaction, trials, int8, {}
        self.clash, self.error = clash, error

    def truth(self, levers):
        """In INT8, the levers other than size lose `interaction` times their sum, and a smaller size `clash` more."""
        size, width = levers.get("short_side", 800) / 800, levers.get("pyramid_channels", 256) / 256
        work = size**2 * (0.5 + 0.5 * width**2) * (1 - levers.get("prune", 0)) * levers.get("proposals", 1000) ** 0.03
        work *= 1 - levers.get("low_rank", 0)
        losses = [8 * (1 - size) ** 2, 0.02 / width**3 - 0.02, 12 * levers.get("prune", 0) ** 2]
        losses += [
            3 * levers.get("rpn_skip", 0),
            0.1 * levers.get("int8_share", 0),
            15 * levers.get("low_rank", 0) ** 2,
        ]
        loss = sum(losses)
        if "int8_share" in levers:
            loss = losses[0] + self.interaction * sum(losses[1:]) + self.clash * (size < 1)
        return work, 100 * work * (self.int8 if "int8_share" in levers else 1), loss

    def measure(self, variants, finalists=False):
        for levers in variants:
            if (key := frozenset(levers.items())) not in self.seen:
                if (left := self.left) <= 0:
                    raise OutOfTimeError
                work, ms, _ = self.truth(levers)
                self.left, self.seen[key] = left - 1, Trial(levers, work, levers.get("int8_share", 0), ms, [])
        return [self.seen[frozenset(levers.items())] for levers in variants]

    def loss(self, trial, reference):
        loss = self.truth(trial.levers)[2] - self.truth(reference.levers)[2]
        return Estimate(loss, self.error * loss)

    def search(self, max_drop=1.0, max_ms=None):
        search = Search(self, *self.measure([{}]), max_drop, max_ms)
        search.run(HEADS, TRUNK)
        return search

    def everything(self):
        for settings in itertools.product(*([{}, *ladder] for ladder in (HEADS | TRUNK).values())):
            yield self.truth({name: value for setting in settings for name, value in setting.items()})[1:]


class FewFrames(KnownTrials):
    """Each size has luck of its own, of 0.8 AP, and each variant of a size 0.3 more."""

    def __init__(self, seed):
        super().__init__()
        self.luck = defaultdict(np.random.default_rng(seed).normal)

    def loss(self, trial, reference):
        def measured(each):
            size = each.levers.get("short_side")
            return self.truth(each.levers)[2] + 0.8 * self.luck[size] + 0.3 * self.luck[each]

        resized = trial.levers.get("short_side") != reference.levers.get("short_side")
        error = 0 if trial is reference else 2**0.5 * math.hypot(0.8 * resized, 0.3)
        return Estimate(measured(trial) - measured(reference), error)


def test_noise_neither_scares_it_off_a_smaller_input_nor_lures_it_far_past_the_budget():
    chosen = [FewFrames(seed).search().candidates[0].levers for seed in range(40)]
    losses = np.array([KnownTrials().truth(levers)[2] for levers in chosen])
    assert np.mean(["short_side" in levers for levers in chosen]) >= 0.6
    assert np.mean(losses <= 1) >= 0.8
    assert np.mean(losses <= 2) >= 0.95


def test_the_original_stays_a_candidate_behind_a_variant_that_loses_nothing():
    runner = KnownTrials()
    runner.loss = lambda *_: Estimate()
    search = runner.search()
    assert search.original not in search.front
    assert search.candidates[-1] is search.original


def test_a_ladder_evens_out_noisy_settings_and_keeps_exact_ones():
    assert [each.loss for each in smoothed([Estimate(loss) for loss in (2, 0, 9)])] == pytest.approx([2, 0, 9])
    unlucky, *_, last = smoothed([Estimate(loss, 1.2) for loss in (1.8, 0, -0.3, 0.4, 0.2, 3, 8)])
    assert unlucky.cautious < 1 < last.loss - 2 * last.error


@pytest.mark.parametrize("interaction", [0.5, 1, 2.5])
@pytest.mark.parametrize("max_drop", [0.3, 1, 3])
def test_it_comes_near_the_best_within_the_budget_in_few_trials(interaction, max_drop):
    runner = KnownTrials(interaction)
    best = runner.search(max_drop).candidates[0]
    assert runner.truth(best.levers)[2] <= max_drop
    assert best.ms <= 1.35 * min(ms for ms, loss in runner.everything() if loss <= max_drop)
    assert len(runner.seen) < 42


@pytest.mark.parametrize("error", [0, 0.1, 0.3])
def test_levers_that_clash_are_found_out(error):
    runner = KnownTrials(clash=2, error=error)
    best = runner.search().candidates[0]
    assert runner.truth(best.levers)[2] <= 1
    assert best.ms < 50


@pytest.mark.parametrize("max_ms", [60, 20, 6])
def test_it_comes_near_the_most_accurate_within_a_latency(max_ms):
    runner = KnownTrials()
    best = runner.search(max_ms=max_ms).candidates[0]
    assert best.ms <= max_ms
    assert runner.truth(best.levers)[2] <= 0.1 + 1.2 * min(loss for ms, loss in runner.everything() if ms <= max_ms)


def test_a_latency_out_of_reach_has_no_best():
    assert not KnownTrials().search(max_ms=0.01).candidates


def test_int8_is_left_out_where_it_is_slower():
    assert "int8_share" not in KnownTrials(int8=1.3).search().candidates[0].levers


@pytest.mark.parametrize("trials", [1, 2, 12])
def test_out_of_time_it_gives_the_best_so_far(trials):
    runner = KnownTrials(trials=trials)
    search = runner.search()
    assert search.cut_short
    assert runner.truth(search.candidates[0].levers)[2] <= 1
    assert bool(search.candidates[0].levers) == (trials > 1)


def test_a_smaller_canvas_still_holds_its_frames():
    assert [scaled_canvas((1088, 800), side / 800) for side in (736, 608, 480)] == [(992, 736), (832, 608), (640, 480)]
