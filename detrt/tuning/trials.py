"""Makes, runs and times the variants that the search asks for, within its time, and remembers the results."""

import json
import logging
import math
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from detrt.api.models.origin import Origin
from detrt.api.models.stopwatch import Stopwatch
from detrt.calibration.network import Network
from detrt.core.cache import cached
from detrt.core.detections import Detections, Image
from detrt.core.errors import DetrtError
from detrt.core.files import sha256
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import Sample, paths_of
from detrt.evaluation.gate import Gate
from detrt.evaluation.passes import batches_of
from detrt.evaluation.together import detect_together
from detrt.graph.integrity import sealed
from detrt.graph.model import load_model
from detrt.runtime.cpu.session import usable_cores
from detrt.tuning.judging import Detected, estimated_loss
from detrt.tuning.levers import Levers, UnusableError, as_flags
from detrt.tuning.search import OutOfTimeError, Trial
from detrt.tuning.shrinker import Shrinker

log = logging.getLogger(__name__)

_SHARE_FOR_SINGLE_LEVERS = 0.65  # of the time


@contextmanager
def _as_unusable(variants: Sequence[Levers]) -> Iterator[None]:
    """A variant that cannot be made, built or run is left out of the search. The original's failure ends it."""
    try:
        yield
    except DetrtError as error:
        if isinstance(error, UnusableError) or not any(variants):
            raise
        raise UnusableError(f"{'; '.join(map(as_flags, variants))}: {error}") from error


class Trials:
    def __init__(
        self,
        origin: Origin,
        samples: Sequence[Sample],
        dataset: Dataset | None,
        target: str,
        stopwatch: Stopwatch | None,
        folder: Path,
        max_drop: float,
    ) -> None:
        """There is a `stopwatch` if the `target` back end is at hand. The original is measured at once."""
        self._origin, self._paths, self._target, self._stopwatch = origin, paths_of(samples), target, stopwatch
        self._folder, self._shrinker = folder, Shrinker(origin.trace, self._paths, target, self._batches)
        machine = stopwatch and (stopwatch.description, platform.node(), usable_cores())
        self._key = sha256(origin.path), [sample.digest for sample in samples], target, machine
        self._done: dict[str, Trial] = {}
        self._deadline = self._singles_deadline = self._last_deadline = math.inf
        self.original_seconds = 0.0  # that it took to measure
        (self.original,) = self.measure([{}], finalists=True)
        self.gate = Gate(lambda _: self.original.found, origin.manifest.labels, dataset or self._paths, max_drop)
        self.gate.require_enough()
        detected = cache(lambda trial: Detected(trial.found, self.gate.score(trial.found)))
        self.loss = cache(lambda trial, reference: estimated_loss(detected(trial), detected(reference)))

    def allow(self, seconds: float) -> None:
        self._singles_deadline = time.monotonic() + _SHARE_FOR_SINGLE_LEVERS * seconds
        self._deadline = self._last_deadline = time.monotonic() + seconds

    def _require_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError

    def _batches(self, paths: Sequence[Path], size: int) -> Iterator[list[Image]]:
        with closing(batches_of(paths, size)) as batches:
            for batch in batches:
                self._require_time()
                yield batch

    def _path(self, levers: Levers) -> Path:
        return self._folder / f"{as_flags(levers).replace(' ', '')}.onnx" if levers else self._origin.path

    def file(self, levers: Levers) -> Path:
        if not (path := self._path(levers)).exists():
            self._require_time()
            path.write_bytes(sealed(self._shrinker.make(levers)))
        return path

    def time(self, levers: Levers, rounds: int = 1) -> tuple[float, float]:
        assert self._stopwatch
        with _as_unusable([levers]):
            return self._stopwatch.time(self.file(levers) if levers else None, rounds)

    def _ms(self, levers: Levers) -> float:
        """At the speed that the machine had for the original."""
        before, after = self.time(levers)
        return self.original.cost * after / before if levers else after

    def measure(self, variants: Sequence[Levers], *, finalists: bool = False) -> list[Trial]:
        """Several variants must share their input size. They then share the activations that they have in common."""
        timed = bool(self._stopwatch) and (finalists or self._target == "cpu")  # an engine takes minutes to build
        names = [f"{as_flags(levers)} {timed}" for levers in variants]
        if not self._done.keys() >= set(names):
            self._deadline = self._last_deadline if finalists else self._singles_deadline
            with _as_unusable(variants):
                file = cached("trials.json", (self._key, names), partial(self._record, variants, timed, finalists))
            record = json.loads(file.read_bytes())
            self.original_seconds = self.original_seconds or record["seconds"]
            self._shrinker.sensitivities |= record["sensitivities"]
            for name, levers, (macs, share, ms, found) in zip(names, variants, record["trials"], strict=True):
                self._done[name] = Trial(levers, macs, share, ms, list(map(self._detections, found)))
        return [self._done[name] for name in names]

    def _detections(self, fields: Sequence[Any]) -> Detections:
        boxes, scores, classes = np.array(fields[0], np.float32), np.array(fields[1], np.float32), fields[2]
        return Detections(boxes.reshape(-1, 4), scores, np.array(classes, np.int32), self._origin.manifest.labels)

    def _record(self, variants: Sequence[Levers], timed: bool, keep: bool, path: Path) -> None:
        began, rows = time.monotonic(), list[list[Any]]()
        for levers in variants:
            log.info("Trying %s.", as_flags(levers) or "the original")
            graph, manifest = load_model(self.file(levers))
            share = manifest.quantization.share if manifest.quantization else 0.0
            rows.append([Network(graph).macs, share, self._ms(levers) if timed else None])
        models = (load_model(self.file(levers))[0] for levers in variants)
        for row, found in zip(rows, detect_together(models, self._batches(self._paths, manifest.batch)), strict=True):
            row.append([(each.xyxy.tolist(), each.confidence.tolist(), each.class_id.tolist()) for each in found])
        record = {"trials": rows, "sensitivities": self._shrinker.sensitivities, "seconds": time.monotonic() - began}
        path.write_text(json.dumps(record))
        for levers in () if keep else variants:
            self._path(levers).unlink()
