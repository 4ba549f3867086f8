"""Timing in turns, so that the contenders meet the same clocks and temperatures."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from detrt.core.detections import Image
from detrt.runtime.backend import Backend, detect_each

T = TypeVar("T")
Name = TypeVar("Name")

_STOPWATCH_WARM_UP = 2  # turns
_MIN_TURNS = 3
_MAX_TURNS = 100
_MS_IN_A_ROUND = 500


def rotations(contenders: Sequence[T], turns: int) -> Iterator[list[T]]:
    """The order of the contenders in each turn. A different one goes first each time."""
    for turn in range(turns):
        first = turn % len(contenders)
        yield [*contenders[first:], *contenders[:first]]


def take_turns(
    contenders: Mapping[Name, Callable[[T], object]], inputs: Sequence[T], warm_up: int
) -> dict[Name, list[float]]:
    """Each contender's milliseconds on each input, after `warm_up` turns that do not count."""
    inputs = [inputs[0]] * warm_up + list(inputs)
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    for item, order in zip(inputs, rotations(list(contenders), len(inputs)), strict=True):
        for name in order:
            began = time.perf_counter()
            contenders[name](item)
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: each[warm_up:] for name, each in times.items()}


def median_latencies(backends: Sequence[Backend], frames: Sequence[Image], turns: int, warm_up: int) -> list[float]:
    """Each back end's median milliseconds from a full batch of frames to its boxes."""
    size = backends[0].manifest.batch
    batches = [[frames[turn % len(frames)]] * size for turn in range(turns)]
    contenders = {number: partial(detect_each, backend) for number, backend in enumerate(backends)}
    return [statistics.median(times) for times in take_turns(contenders, batches, warm_up).values()]


@dataclass(frozen=True)
class PairedTiming:
    original_ms: float
    variant_ms: float


class Stopwatch:
    """Times variants of a model in turns with the original, so that a change in the machine's speed cancels out."""

    def __init__(self, original: Path, open_model: Callable[[Path], Backend], frames: Sequence[Image]) -> None:
        self._open_model = open_model
        self._frames = frames
        self._original = open_model(original)
        self.description = self._original.description
        (once,) = median_latencies([self._original], frames, 1, _STOPWATCH_WARM_UP)
        self._turns_in_a_round = min(max(round(_MS_IN_A_ROUND / once), _MIN_TURNS), _MAX_TURNS)

    def time(self, variant: Path | None, rounds: int = 1) -> PairedTiming:
        """With no `variant`, both times are the original's."""
        turns = rounds * self._turns_in_a_round
        if variant is None:
            (alone,) = median_latencies([self._original], self._frames, turns, _STOPWATCH_WARM_UP)
            return PairedTiming(alone, alone)
        with closing(self._open_model(variant)) as backend:
            return PairedTiming(*median_latencies([self._original, backend], self._frames, turns, _STOPWATCH_WARM_UP))

    def close(self) -> None:
        self._original.close()
