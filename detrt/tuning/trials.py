"""Makes, runs and times the variants that the search asks for, within its time, and remembers the results."""

import json
import logging
import math
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

import onnx

from detrt.calibration.network import Network
from detrt.core.cache import cached
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.core.files import sha256
from detrt.core.manifest import Manifest
from detrt.core.options import as_flags
from detrt.evaluation.latency import PairedTiming, Stopwatch
from detrt.evaluation.passes import batches_of, from_stored, to_stored
from detrt.evaluation.together import detect_together
from detrt.evaluation.verdict import Baseline, Frames, paths_in
from detrt.graph.integrity import sealed
from detrt.graph.model import load_model
from detrt.runtime.cpu.session import usable_cores
from detrt.tuning.estimates import Estimate
from detrt.tuning.judging import Detected, estimated_loss
from detrt.tuning.levers import Levers, UnusableError
from detrt.tuning.search import OutOfTimeError, Trial
from detrt.tuning.shrinker import Shrinker

log = logging.getLogger(__name__)

_SHARE_FOR_SINGLE_LEVERS = 0.65  # of the time


class TunableModel(Protocol):
    """The model that tuning starts from."""

    path: Path  # its exported file
    manifest: Manifest

    def trace(self, levers: Levers) -> onnx.ModelProto:
        """Its variant with some levers that need no frames."""


@contextmanager
def _failure_as_unusable(variants: Sequence[Levers]) -> Iterator[None]:
    """A variant that cannot be made, built or run is left out of the search. The original's failure ends it."""
    try:
        yield
    except DetrtError as error:
        is_the_original = not any(variants)
        if is_the_original or isinstance(error, UnusableError):
            raise
        raise UnusableError(f"{'; '.join(map(as_flags, variants))}: {error}") from error


class Trials:
    """The search's TrialRunner. It measures the original at once.

    There is a `stopwatch` if the `target` back end is at hand. The variants' files go to `folder`.
    """

    def __init__(
        self, model: TunableModel, frames: Frames, target: str, stopwatch: Stopwatch | None, folder: Path
    ) -> None:
        self._model = model
        self._paths = paths_in(frames)
        self._target = target
        self._stopwatch = stopwatch
        self._folder = folder
        self._shrinker = Shrinker(model.trace, self._paths, target, self._batches)

        machine = (stopwatch.description, platform.node(), usable_cores()) if stopwatch else None
        self._key = sha256(model.path), [sha256(path) for path in self._paths], target, machine
        self._done: dict[str, Trial] = {}
        self._detected: dict[Trial, Detected] = {}
        self._losses: dict[tuple[Trial, Trial], Estimate] = {}

        self.allow(math.inf)
        self.original_seconds = 0.0  # how long the original took to measure
        (self.original,) = self.measure([{}], finalists=True)
        self.baseline = Baseline(frames, model.manifest.labels, self.original.found)

    def allow(self, seconds: float) -> None:
        """Sets the time that is left. Work beyond it raises OutOfTimeError."""
        now = time.monotonic()
        self._single_levers_deadline = now + _SHARE_FOR_SINGLE_LEVERS * seconds
        self._finalists_deadline = now + seconds
        self._deadline = self._finalists_deadline

    def measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        """Several variants must share their input size. They then share the activations that they have in common."""
        is_worth_timing = finalists or self._target == "cpu"  # an engine takes minutes to build
        timed = self._stopwatch is not None and is_worth_timing
        names = [f"{as_flags(levers)} {timed}" for levers in variants]

        def run(file: Path) -> None:
            file.write_text(json.dumps(self._run(variants, timed)))
            if not finalists:
                for levers in variants:
                    self._path(levers).unlink()

        if any(name not in self._done for name in names):
            self._deadline = self._finalists_deadline if finalists else self._single_levers_deadline
            with _failure_as_unusable(variants):
                record = json.loads(cached("trials.json", (self._key, names), run).read_bytes())
            self.original_seconds = self.original_seconds or record["seconds"]
            self._shrinker.sensitivities |= record["sensitivities"]
            for name, levers, entry in zip(names, variants, record["trials"], strict=True):
                found = [from_stored(each, self._model.manifest.labels) for each in entry["found"]]
                self._done[name] = Trial(levers, entry["macs"], entry["int8_share"], entry["ms"], found)
        return [self._done[name] for name in names]

    def loss(self, trial: Trial, reference: Trial) -> Estimate:
        if (trial, reference) not in self._losses:
            self._losses[trial, reference] = estimated_loss(self._scored(trial), self._scored(reference))
        return self._losses[trial, reference]

    def file(self, levers: Levers) -> Path:
        """A variant's model, which is made if it is not there."""
        path = self._path(levers)
        if not path.exists():
            self._require_time()
            path.write_bytes(sealed(self._shrinker.make(levers)))
        return path

    def time(self, levers: Levers, rounds: int = 1) -> PairedTiming:
        assert self._stopwatch
        with _failure_as_unusable([levers]):
            return self._stopwatch.time(self.file(levers) if levers else None, rounds)

    def _run(self, variants: Sequence[Levers], timed: bool) -> dict[str, Any]:
        """Measures the variants, and gives what the cache keeps of that."""
        began = time.monotonic()
        entries = [self._cost_of(levers, timed) for levers in variants]
        models = (load_model(self.file(levers))[0] for levers in variants)
        detections = detect_together(models, self._batches(self._paths, self._model.manifest.batch))
        for entry, found in zip(entries, detections, strict=True):
            entry["found"] = [to_stored(each) for each in found]
        return {"trials": entries, "sensitivities": self._shrinker.sensitivities, "seconds": time.monotonic() - began}

    def _cost_of(self, levers: Levers, timed: bool) -> dict[str, Any]:
        log.info("Trying %s.", as_flags(levers) or "the original")
        graph, manifest = load_model(self.file(levers))
        return {
            "macs": Network(graph).macs,
            "int8_share": manifest.quantization.share if manifest.quantization else 0.0,
            "ms": self._comparable_ms(levers) if timed else None,
        }

    def _comparable_ms(self, levers: Levers) -> float:
        """A variant's time at the speed that the machine had when the original was measured."""
        timing = self.time(levers)
        if not levers:
            return timing.original_ms
        return self.original.cost * timing.variant_ms / timing.original_ms

    def _scored(self, trial: Trial) -> Detected:
        if trial not in self._detected:
            self._detected[trial] = Detected(trial.found, self.baseline.score(trial.found))
        return self._detected[trial]

    def _path(self, levers: Levers) -> Path:
        if not levers:
            return self._model.path
        return self._folder / f"{as_flags(levers).replace(' ', '')}.onnx"

    def _require_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError

    def _batches(self, paths: Sequence[Path], size: int) -> Iterator[list[Image]]:
        with closing(batches_of(paths, size)) as batches:
            for batch in batches:
                self._require_time()
                yield batch
