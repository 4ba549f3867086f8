"""How well `detrt tune` chooses when its measurements are noisy, by simulation. It takes seconds.

    python -m benchmarks.search [--seeds 500] [--max-drop 1]

The search and its estimates are the real ones. The models are not: each lever has about the speed-up and the loss that
docs/performance.md lists for it, losses add up, and each measurement has the noise of 77 frames.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from detrt.tuning.estimates import Estimate
from detrt.tuning.judging import steadied_by_drift
from detrt.tuning.levers import INT8, SIZE, Ladders, Levers
from detrt.tuning.search import Search, Trial

SIZE_LUCK = 0.9  # AP. The standard deviation that all variants of one input size share
VARIANT_LUCK = 0.28  # AP. That of each variant on top
DRIFT_SPREAD = 0.6  # of the logarithm of the loss that drift implies, around the true one
DRIFT_OF_RESIZING = 4.0  # AP that drift implies for another input size, whatever that really loses


@dataclass(frozen=True)
class Lever:
    option: str
    values: Sequence[float]
    speed_ups: Sequence[float]
    losses: Sequence[float]


SIDES = 736, 672, 608, 544, 480, 416
SPLIT = 0.05, 0.1, 0.15, 0.22
PRUNED = 0.03, 0.07, 0.12, 0.2
HEADS = "proposals", "RPN levels", "pyramid", "decoder layers"
MODELS = {
    "DETR": {
        INT8: Lever("int8_share", [1], [3.0], [0.1]),
        SIZE: Lever("short_side", SIDES, [(800 / side) ** 2 for side in SIDES], [1.6, 2.5, 3.6, 5, 7, 10]),
        "decoder layers": Lever("decoder_layers", [5, 4, 3, 2], [1.005, 1.01, 1.015, 1.02], [0.2, 0.7, 1.4, 3.7]),
        "low rank": Lever("low_rank", SPLIT, [1 / (1 - share) for share in SPLIT], [0.1, 0.4, 0.9, 2.5]),
        "channels": Lever("prune", PRUNED, [1 / (1 - share) for share in PRUNED], [0.1, 0.5, 1.7, 4]),
    },
    "Faster R-CNN": {
        INT8: Lever("int8_share", [1], [3.0], [0.05]),
        SIZE: Lever("short_side", SIDES, [1.17, 1.38, 1.63, 1.99, 2.48, 3.1], [0, 0.05, 0.1, 0.6, 1.7, 3.5]),
        "proposals": Lever("proposals", [300, 100, 50], [1.1, 1.13, 1.14], [0, 0, 0.05]),
        "RPN levels": Lever("rpn_skip", [1], [1.21], [1.8]),
        "pyramid": Lever("pyramid_channels", [160, 96, 64, 48], [1.39, 1.77, 2.0, 2.13], [0, 0.2, 0.4, 0.7]),
        "low rank": Lever("low_rank", SPLIT, [1 / (1 - share) for share in SPLIT], [0.1, 0.2, 0.4, 0.7]),
        "channels": Lever("prune", PRUNED, [1 / (1 - share) for share in PRUNED], [0.4, 1.0, 2.1, 4.5]),
    },
}


class SimulatedTrials:
    def __init__(self, model: Mapping[str, Lever], seed: int) -> None:
        self._model = model
        self._luck = defaultdict(np.random.default_rng(seed).normal)
        self._trials: dict[frozenset, Trial] = {}

    def ladders(self, heads: bool) -> Ladders:
        levers = {title: lever for title, lever in self._model.items() if (title in HEADS) == heads}
        return {title: [{lever.option: value} for value in lever.values] for title, lever in levers.items()}

    def truth(self, levers: Levers) -> tuple[float, float]:
        """The speed-up and the loss."""
        speed_up = 1.0
        loss = 0.0
        for lever in self._model.values():
            if lever.option in levers:
                index = int(np.argmin(np.abs(np.subtract(lever.values, levers[lever.option]))))
                speed_up *= lever.speed_ups[index]
                loss += lever.losses[index]
        return speed_up, loss

    def measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        trials = []
        for levers in variants:
            ms = 1000 / self.truth(levers)[0]
            in_float = {option: value for option, value in levers.items() if option != "int8_share"}
            macs = round(1e9 / self.truth(in_float)[0])
            trial = Trial(levers, macs, levers.get("int8_share", 0), ms, [])
            trials.append(self._trials.setdefault(frozenset(levers.items()), trial))
        return trials

    def _measured(self, trial: Trial) -> float:
        luck = SIZE_LUCK * self._luck[trial.levers.get("short_side")] + VARIANT_LUCK * self._luck[trial]
        return self.truth(trial.levers)[1] + luck

    def loss(self, trial: Trial, reference: Trial) -> Estimate:
        if trial is reference:
            return Estimate()
        resized = trial.levers.get("short_side") != reference.levers.get("short_side")
        error = math.sqrt(2) * math.hypot(SIZE_LUCK if resized else 0, VARIANT_LUCK)
        by_ap = Estimate(self._measured(trial) - self._measured(reference), error)
        true_loss = abs(self.truth(trial.levers)[1] - self.truth(reference.levers)[1])
        by_drift = (true_loss + 0.05) * math.exp(DRIFT_SPREAD * self._luck[trial, "drift"])
        return steadied_by_drift(by_ap, by_drift + (DRIFT_OF_RESIZING if resized else 0))


def simulate(model: Mapping[str, Lever], seeds: int, max_drop: float) -> str:
    outcomes = []
    for seed in range(seeds):
        runner = SimulatedTrials(model, seed)
        search = Search(runner, runner.measure([{}])[0], max_drop)
        search.run(runner.ladders(heads=True), runner.ladders(heads=False))
        outcomes.append(runner.truth(search.candidates[0].levers))
    speed_ups, losses = np.transpose(outcomes)
    return (
        f"{np.exp(np.log(speed_ups).mean()):.2f}x faster, {losses.mean():.2f} AP lost; "
        f"{np.mean(losses > max_drop + 1e-9):.0%} over the budget, {np.mean(losses > 2 * max_drop):.0%} over twice it"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--max-drop", type=float, default=1.0)
    args = parser.parse_args()
    for name, model in MODELS.items():
        print(f"{name}: {simulate(model, args.seeds, args.max_drop)}")


if __name__ == "__main__":
    main()
