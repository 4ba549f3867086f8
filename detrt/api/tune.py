"""Finds the fastest variant of a model within an accuracy budget, or the most accurate within a latency."""

import logging
import math
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from detrt.api.arguments import TuneArguments
from detrt.api.evaluate import is_labelled
from detrt.api.export import CHECK_IMAGES_FROM_DATA
from detrt.api.models.backends import choose_backend
from detrt.api.models.origin import Origin
from detrt.api.models.stopwatch import Stopwatch
from detrt.api.verb import verb
from detrt.core.cache import scratch_folder
from detrt.core.errors import DetrtError
from detrt.core.files import atomic, require_onnx_output, require_output
from detrt.core.options import as_list
from detrt.core.progress import Pace
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import Sample, evenly, paths_of, sampled
from detrt.datasets.split import MIN_FRAMES, split
from detrt.evaluation.checks import CheckFailedError, warn_of_poor_fit
from detrt.evaluation.gate import Gate
from detrt.evaluation.passes import detect_all
from detrt.export.options import CanvasOptions, CheckpointOptions
from detrt.export.settings import as_typed
from detrt.families import ModelOptions
from detrt.runtime.cpu.backend import CpuBackend
from detrt.tuning.judging import Finding, held_out
from detrt.tuning.levers import Levers, UnusableError, as_flags
from detrt.tuning.options import Goal
from detrt.tuning.report import describe, page, summary
from detrt.tuning.search import Search, Trial
from detrt.tuning.trials import Trials
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

_FINAL_TIMING_ROUNDS = 3


@verb(TuneArguments)
def tune(arguments: TuneArguments) -> dict[str, Any]:
    """Writes the fastest variant within an accuracy budget, with a report beside it. Returns what `--json` writes.

    Example:
        result = tune("person.pth", "instances.json", "tuned.onnx", max_drop=1.0)
        print(result["chosen"])
    """
    pace = Pace(0)
    model = arguments.model
    path = Path(arguments.path)
    names = as_list(arguments.data)
    keep_front = arguments.keep_front
    goal = arguments.part(Goal)
    options = arguments.given(CheckpointOptions, CanvasOptions, ModelOptions)
    _require_paths(model, path, Path(keep_front) if keep_front else None)
    at_hand = "cpu" if goal.target == "cpu" else choose_backend("", None)
    target = goal.target or at_hand
    if target != at_hand and goal.max_latency:
        raise DetrtError("--max-latency needs the device, and this machine has no TensorRT. Use --keep-front instead.")
    if target != at_hand:
        log.warning("There is no TensorRT here to time on, so variants are ranked by multiply-adds.")
    if is_labelled(names) and len(names) > 1:
        raise DetrtError("A COCO file is used alone. Leave out the other --data.")
    if arguments.images and not is_labelled(names):
        raise DetrtError("--images names the images of a COCO file, and --data is none. Give the folder as --data.")
    dataset = Dataset.load(names[0], arguments.images) if is_labelled(names) else None
    sources = sorted(dataset.images.values()) if dataset else names

    with ExitStack() as stack:
        samples = stack.enter_context(
            sampled(sources, arguments.frames, arguments.duration, MIN_FRAMES, stills=dataset is not None)
        )
        folder, parts = stack.enter_context(scratch_folder()), split(samples)
        choosing = parts.ranges + parts.sensitivity
        few = paths_of(evenly(choosing, CHECK_IMAGES_FROM_DATA))
        origin = Origin(model, options, folder, few, dataset.path if dataset else None, _part(dataset, choosing))
        stopwatch = None
        warn_of_poor_fit(origin.manifest, [sample.size for source in samples for sample in source])
        if target == at_hand:
            stopwatch = stack.enter_context(closing(Stopwatch(origin.path, target, list(map(read_image, few)))))
        log.info("Choosing on %d frames, and keeping %d for the verdict.", len(choosing), len(parts.gate))
        trials = Trials(origin, choosing, _part(dataset, choosing), target, stopwatch, folder, goal.budget)
        trials.allow(60 * goal.time_limit - pace.elapsed - 2 * trials.original_seconds)  # the verdict takes two passes
        search = Search(trials, trials.original, goal.budget, goal.max_latency)
        search.run(*origin.ladders())
        trials.allow(math.inf)

        best, speed = _choose(search, trials, goal)
        finding = best and _verify(trials, origin, best, _part(dataset, parts.gate) or paths_of(parts.gate), goal)
        result: dict[str, Any] = {
            "model": origin.manifest.source,
            "max_drop": None if goal.max_latency else goal.budget,
            "max_latency": goal.max_latency,
            "timed_on": stopwatch and stopwatch.description,
            "frames": len(choosing),
            "chosen": best and dict(best.levers),
            "held_out": finding and asdict(finding),
            "speed": speed,
            "report": str(path.with_suffix(".html")),
        } | describe(search, best, partial(_flags, origin, target))
        result["summary"] = summary(result)
        with atomic(path.with_suffix(".html")) as draft:
            draft.write_text(page(result), encoding="utf-8")
        if keep_front:
            _keep([trials.file(trial.levers) for trial in search.front], Path(keep_front), path.stem)
        if not (best and finding) or finding.verdict == "failed":
            raise CheckFailedError(f"{' '.join(result['summary'])} {path} was not written; see {result['report']}.")
        _publish(trials.file(best.levers), path)
    return result


def _require_paths(model: Any, path: Path, keep_front: Path | None) -> None:
    inputs = [Path(model)] if isinstance(model, str | Path) else []
    require_onnx_output(path, inputs)
    require_output(path.with_suffix(".html"), inputs)
    if keep_front:
        require_output(keep_front / path.name if keep_front.exists() else keep_front)
        for earlier in _front_files(keep_front, path.stem):
            require_output(earlier, inputs)


def _front_files(folder: Path, stem: str) -> list[Path]:
    return [file for file in folder.glob("*.onnx") if re.fullmatch(rf"{re.escape(stem)}\.front-\d+", file.stem)]


def _keep(models: Sequence[Path], folder: Path, stem: str) -> None:
    folder.mkdir(exist_ok=True)
    names = [folder / f"{stem}.front-{number}.onnx" for number in range(len(models))]
    for model, name in zip(models, names, strict=True):
        _publish(model, name)
    for earlier in set(_front_files(folder, stem)).difference(names):
        earlier.unlink()


def _flags(origin: Origin, target: str, levers: Levers) -> str:
    """What `detrt export` needs beside the user's own options, and --calib."""
    size = " --size {}x{}".format(*origin.canvas(levers)) if "short_side" in levers else ""
    found = as_typed({name: value for name, value in origin.found.items() if name not in levers})
    return f"{found} {as_flags(levers)}".strip() + size + (f" --for {target}" if "int8_share" in levers else "")


def _part(dataset: Dataset | None, samples: Sequence[Sample]) -> Dataset | None:
    if dataset is None:
        return None
    ids = {path: id_ for id_, path in dataset.images.items()}
    return replace(dataset, images={ids[sample.path]: sample.path for sample in samples})


def _publish(source: Path, path: Path) -> None:
    with atomic(path) as draft:
        shutil.copyfile(source, draft)


def _verify(trials: Trials, origin: Origin, best: Trial, frames: Dataset | list[Path], goal: Goal) -> Finding:
    log.info("Judging the choice on the frames that were kept back.")
    with closing(CpuBackend(origin.path)) as original:
        gate = Gate(partial(detect_all, original), origin.manifest.labels, frames, goal.budget)
    with closing(CpuBackend(trials.file(best.levers))) as tuned:
        return held_out(gate, detect_all(tuned, gate.paths), None if goal.max_latency else goal.budget)


def _choose(search: Search, trials: Trials, goal: Goal) -> tuple[Trial | None, dict[str, float | None] | None]:
    """The best trial and its speed. It is timed again, since the best of many timings is partly luck."""
    for trial in search.candidates:
        if trial.ms is None:
            return trial, {"original_ms": None, "ms": None, "speed_up": trials.original.work / trial.work}
        try:
            before, after = trials.time(trial.levers, _FINAL_TIMING_ROUNDS)
        except UnusableError as error:
            log.warning("Left out: %s", error)
            continue
        if after <= (goal.max_latency or before):
            return trial, {"original_ms": before, "ms": after, "speed_up": before / after}
    return None, None
