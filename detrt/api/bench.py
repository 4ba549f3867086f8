"""`bench`: times several models and precisions side by side, on real frames."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from detrt.api.arguments import BenchArguments
from detrt.api.models.variants import Variant, variants_of
from detrt.api.verb import verb
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.core.files import require_output
from detrt.core.options import Paths, as_list
from detrt.datasets.coco import Dataset
from detrt.evaluation.checks import warn_of_poor_fit
from detrt.evaluation.passes import detect_all
from detrt.evaluation.plot import plot_latencies
from detrt.evaluation.precision import Scored
from detrt.evaluation.results import BenchResult, BenchRow
from detrt.evaluation.sensors.facts import machine_facts
from detrt.evaluation.sensors.monitor import Monitor, find_sensors
from detrt.evaluation.timed_run import TimedRun, run_in_turns
from detrt.evaluation.timing_frames import frames_for_timing
from detrt.video.sources import list_images

log = logging.getLogger(__name__)


@verb(BenchArguments)
def bench(arguments: BenchArguments) -> BenchResult:
    """Measures the latency, throughput and energy of models. Returns what `detrt bench --json` writes.

    Example:
        for row in bench(["a.onnx", "b.onnx"], source="yard.mp4", fps=30)["results"]:
            print(row["model"], row["precision"])
    """
    if arguments.images and not arguments.data:
        raise DetrtError("--images names the images of --data. Add that.")
    if arguments.calib and "int8" not in arguments.precision:
        raise DetrtError("--calib applies only with --precision int8.")
    dataset = Dataset.load(arguments.data, arguments.images) if arguments.data else None
    labelled = list(dataset.images.values()) if dataset else []
    if arguments.plot:
        require_output(Path(arguments.plot), labelled + _files_of(arguments.source))
    frames = frames_for_timing(arguments.source, labelled)
    frame_size = size_of(frames[0])
    calib, dataset = _calibration_and_scoring(arguments, dataset)
    models = as_list(arguments.models)
    variants = variants_of(models, arguments.precision, arguments.backend, frame_size, arguments.size, calib)
    usable = [variant for variant in variants if not variant.refused]
    if not usable:
        raise DetrtError(str(variants[0].refused))

    uses_gpu = any(variant.kind == "tensorrt" for variant in variants)
    sensors = find_sensors(uses_gpu)
    with ExitStack() as stack:
        runs = {}
        for variant in usable:
            backend = stack.enter_context(closing(variant.open()))
            warn_of_poor_fit(backend.manifest, [frame_size] * len(frames))
            runs[variant] = TimedRun(backend, frames, arguments.fps, arguments.streams, Monitor(sensors))
        run_in_turns(list(runs.values()), arguments.seconds)
        rows = [_row(variant, runs.get(variant), dataset, arguments.layers) for variant in variants]

    machine = machine_facts(uses_gpu, sensors)
    result = BenchResult(
        machine=machine, frame_size=frame_size, fps=arguments.fps, streams=arguments.streams, results=rows
    )
    if arguments.plot:
        _plot(Path(arguments.plot), runs, result)
    return result


def _files_of(source: str | Path | None) -> list[Path]:
    if not source:
        return []
    return list_images([Path(source)]) if Path(source).is_dir() else [Path(source)]


def _calibration_and_scoring(arguments: BenchArguments, dataset: Dataset | None) -> tuple[Paths, Dataset | None]:
    """The frames that calibrate INT8, and the labelled images that give the AP."""
    if arguments.calib:
        return arguments.calib, dataset
    if arguments.source and Path(arguments.source).exists():
        return [arguments.source], dataset
    if dataset is None or "int8" not in arguments.precision:
        return [], dataset
    log.info("With no --calib, half the images of --data calibrate INT8, and the other half give each AP.")
    images = list(dataset.images.items())
    return [path for _, path in images[::2]], replace(dataset, images=dict(images[1::2]))


def _row(variant: Variant, run: TimedRun | None, dataset: Dataset | None, with_layers: bool) -> BenchRow:
    if run is None:
        return BenchRow(model=variant.name, precision=variant.precision, refused=variant.refused)
    row: BenchRow = {"model": variant.name, "precision": variant.precision, "refused": None, **run.summary()}
    if dataset:
        log.info("Measuring the AP of %s.", variant.title)
        categories = dataset.category_ids(run.backend.manifest.labels)
        found = detect_all(run.backend, list(dataset.images.values()))
        row["ap"] = Scored(dataset, categories, found).figures["ap"]
    if with_layers:
        row["layers"] = run.layers()
    return row


def _plot(path: Path, runs: Mapping[Variant, TimedRun], result: BenchResult) -> None:
    width, height = result["frame_size"]
    device = result["machine"]["gpu"] or result["machine"]["cpu"] or "the CPU"
    latencies = {variant.title: run.latencies for variant, run in runs.items()}
    plot_latencies(path, latencies, f"{width}x{height} frames on {device}", result["fps"])
