"""Times variants of a model in turns with the original, so that a change in the machine's speed cancels out."""

import statistics
from contextlib import closing
from functools import partial
from pathlib import Path

from detrt.api.models.backends import open_backend
from detrt.core.detections import Image
from detrt.evaluation.latency import take_turns
from detrt.graph.model import load_model
from detrt.runtime.backend import Backend, detect_each
from detrt.runtime.cpu.backend import CpuBackend

_MIN_TURNS, _MAX_TURNS, _ENOUGH_MS = 3, 100, 500


class Stopwatch:
    def __init__(self, original: Path, kind: str, frames: list[Image]) -> None:
        self._kind = kind
        self._original = self._open(original)
        self.description = self._original.description
        self._batches = [[frame] * self._original.manifest.batch for frame in frames]
        (once,) = self._take_turns([self._original], 1)
        self._turns = min(max(round(_ENOUGH_MS / once), _MIN_TURNS), _MAX_TURNS)

    def _open(self, path: Path) -> Backend:
        if self._kind == "cpu":
            return CpuBackend(path)
        calibrated = load_model(path)[1].quantization  # its time at a safer precision would say nothing of INT8
        return open_backend(path, self._kind, "int8" if calibrated else None)

    def _take_turns(self, backends: list[Backend], turns: int) -> list[float]:
        contenders = {str(number): partial(detect_each, backend) for number, backend in enumerate(backends)}
        batches = [self._batches[turn % len(self._batches)] for turn in range(turns)]
        return [statistics.median(times) for times in take_turns(contenders, batches, 2).values()]

    def time(self, variant: Path | None, rounds: int = 1) -> tuple[float, float]:
        """The original's and the variant's milliseconds from a batch of frames to its boxes."""
        if variant is None:
            (alone,) = self._take_turns([self._original], rounds * self._turns)
            return alone, alone
        with closing(self._open(variant)) as backend:
            before, after = self._take_turns([self._original, backend], rounds * self._turns)
        return before, after

    def close(self) -> None:
        self._original.close()
