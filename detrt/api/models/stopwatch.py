"""A stopwatch for the variants of a model, on one of this machine's back ends."""

from collections.abc import Sequence
from pathlib import Path

from detrt.api.models.backends import open_backend
from detrt.evaluation.latency import Stopwatch
from detrt.graph.model import load_model
from detrt.runtime.backend import Backend
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image


def stopwatch_for(original: Path, backend: str, frames: Sequence[Path]) -> Stopwatch:
    def open_model(path: Path) -> Backend:
        if backend == "cpu":
            return CpuBackend(path)
        _, manifest = load_model(path)
        # If INT8 does not build, the time at a safer precision would say nothing of it.
        return open_backend(path, backend, "int8" if manifest.quantization else None)

    return Stopwatch(original, open_model, [read_image(path) for path in frames])
