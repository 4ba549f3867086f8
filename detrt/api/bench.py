"""Times several models and precisions side by side, on real frames."""

import itertools
import logging
import platform
import re
import resource
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2

from detrt import __version__
from detrt.api.arguments import BenchArguments
from detrt.api.models.variants import Variant, variants_of
from detrt.api.verb import verb
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.files import SAMPLE_PHOTO, require_output
from detrt.core.options import as_list
from detrt.cuda.machine import open_driver
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import frames_that_decode, readable
from detrt.evaluation import plot as plotting
from detrt.evaluation.checks import warn_of_poor_fit
from detrt.evaluation.latency import in_turn
from detrt.evaluation.passes import detect_all
from detrt.evaluation.precision import Scored
from detrt.evaluation.sensors.monitor import Monitor, find_sensors
from detrt.evaluation.timed_run import TimedRun
from detrt.runtime.cpu.session import usable_cores
from detrt.video.sources import Source, list_images, read_image

log = logging.getLogger(__name__)

ROUNDS = 5
FRAMES = 24
_SAMPLE_SIZE = (1920, 1080)


@verb(BenchArguments)
def bench(arguments: BenchArguments) -> dict[str, Any]:
    """Measures the latency, throughput and energy of models. Returns what `detrt bench --json` writes.

    Example:
        for row in bench(["a.onnx", "b.onnx"], source="yard.mp4", fps=30)["results"]:
            print(row["model"], row["precision"])
    """
    source = arguments.source
    precision = arguments.precision
    plot = arguments.plot
    fps = arguments.fps
    streams = arguments.streams
    if arguments.images and not arguments.data:
        raise DetrtError("--images names the images of --data. Add that.")
    if arguments.calib and "int8" not in precision:
        raise DetrtError("--calib applies only with --precision int8.")
    dataset = Dataset.load(arguments.data, arguments.images) if arguments.data else None
    labelled = list(dataset.images.values()) if dataset else []
    if plot:
        require_output(
            Path(plot),
            [*labelled, *(list_images([Path(source)]) if source and Path(source).is_dir() else []), Path(source or "")],
        )
    frames = _frames(source, labelled)
    frame_size = size_of(frames[0])
    recorded = [source] if source and Path(source).exists() else []
    calib = arguments.calib or recorded
    if dataset and "int8" in precision and not calib:  # no image may both calibrate a model and score it
        calib = labelled[::2]
        dataset = replace(dataset, images=dict(list(dataset.images.items())[1::2]))
        labelled = list(dataset.images.values())
        log.info("With no --calib, half the images of --data calibrate INT8, and the other half give each AP.")
    variants = variants_of(as_list(arguments.models), precision, arguments.backend, frame_size, arguments.size, calib)

    gpu = any(variant.kind == "tensorrt" for variant in variants)
    sensors, rows, trials = find_sensors(gpu), list[dict[str, Any]](), {}
    with ExitStack() as stack:
        for variant in variants:
            rows.append({"model": variant.name, "precision": variant.precision, "refused": variant.refused})
            if not variant.refused:
                opened = stack.enter_context(closing(variant.open()))
                warn_of_poor_fit(opened.manifest, [frame_size] * len(frames))
                rows[-1] |= {
                    "backend": opened.description,
                    "canvas": opened.manifest.canvas,
                    "batch": opened.manifest.batch,
                }
                trials[len(rows) - 1] = TimedRun(opened, frames, fps, streams, Monitor(sensors))
        if not trials:
            raise DetrtError(str(variants[0].refused))
        _take_turns(list(trials.values()), arguments.seconds)
        for index, trial in trials.items():
            rows[index] |= trial.summary()
            if dataset:
                log.info("Measuring the AP of %s.", _title(variants[index]))
                categories = dataset.category_ids(trial.backend.manifest.labels)
                rows[index]["ap"] = Scored(dataset, categories, detect_all(trial.backend, labelled)).figures["ap"]
            if arguments.layers:
                rows[index]["layers"] = trial.layers()

    machine = _machine(gpu) | (sensors.facts() if sensors else {})
    if plot:
        title = f"{frame_size[0]}x{frame_size[1]} frames on {machine['gpu'] or machine['cpu'] or 'the CPU'}"
        latencies = {_title(variants[index]): trial.latencies for index, trial in trials.items()}
        plotting.plot_latencies(Path(plot), latencies, title, fps)
    return {"machine": machine, "frame_size": frame_size, "fps": fps, "streams": streams, "results": rows}


def _title(variant: Variant) -> str:
    return f"{variant.name} {variant.precision}"


def _frames(source: str | Path | None, labelled: Sequence[Path]) -> list[Image]:
    """Of one size, as a camera's are: the commonest."""
    if source and not Path(source).is_dir():
        parsed = Source.parse(str(source))
        step = 1 if parsed.live else 5
        with closing(frames_that_decode(parsed)) as stream:
            return [frame.image for frame in itertools.islice(stream, 0, step * FRAMES, step)]
    if paths := list_images([Path(source)]) if source else labelled:
        if not (frames := [image for _, image in itertools.islice(readable(paths), FRAMES)]):
            raise DetrtError(f"None of the images in {source} can be read.")
        ((size, _),) = Counter(map(size_of, frames)).most_common(1)
        return [frame if size_of(frame) == size else cv2.resize(frame, size) for frame in frames]
    log.info("Timing on the bundled photo at 1080p. For frames of your own, add --source.")
    return [cv2.resize(read_image(SAMPLE_PHOTO), _SAMPLE_SIZE)]


def _take_turns(trials: list[TimedRun], seconds: float) -> None:
    log.info("Warming up.")
    for trial in trials:
        trial.warm_up()
    for number in range(ROUNDS):
        log.info("  round %d of %d", number + 1, ROUNDS)
        for trial in in_turn(trials, number):
            trial.round(seconds / ROUNDS)


def _machine(gpu: bool) -> dict[str, Any]:
    name = None
    with suppress(OSError):
        name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "gpu": f"{open_driver().device.name} (sm_{open_driver().device.capability})" if gpu else None,
        "cpu": name[1] if name else None,
        "cores": usable_cores(),
        "peak_host_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "detrt": __version__,
        "python": platform.python_version(),
        **dict.fromkeys(("driver", "power_mode", "energy_of")),
    }
