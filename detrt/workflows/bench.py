"""Times several models and precisions side by side, on real frames."""

import itertools
import logging
import math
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
from detrt.canvas import Size
from detrt.cuda.machine import open_driver
from detrt.detections import Image, size_of
from detrt.errors import DetrtError
from detrt.evaluation import plot as plotting
from detrt.evaluation.coco import Dataset
from detrt.evaluation.latency import in_turn
from detrt.evaluation.passes import detect_all
from detrt.evaluation.precision import Scored
from detrt.evaluation.sampling import frames_that_decode, readable
from detrt.evaluation.sensors.monitor import Monitor, find_sensors
from detrt.evaluation.trial import Trial
from detrt.files import SAMPLE_PHOTO, require_output
from detrt.matching import ENGINE
from detrt.runtime.session import usable_cores
from detrt.runtime.sources import Source, list_images, read_image
from detrt.workflows.checks import Paths, as_list, warn_of_poor_fit
from detrt.workflows.variants import Variant, variants_of

log = logging.getLogger(__name__)

ROUNDS, FRAMES, MAX_STREAMS = 5, 24, 64
_SAMPLE_SIZE = (1920, 1080)


def bench(
    models: Paths,
    *,
    source: str | Path | None = None,
    precision: Sequence[str] = (),
    data: str | Path | None = None,
    images: str | Path | None = None,
    calib: Paths | None = None,
    size: Size | None = None,
    fps: float | None = None,
    streams: int | None = None,
    seconds: float = 15,
    layers: bool = False,
    plot: str | Path | None = None,
    backend: str | None = None,
) -> dict[str, Any]:
    """Returns what `detrt bench --json` writes. The options are that command's."""
    precision = [precision] if isinstance(precision, str) else precision
    for flag, value, valid, cure in (
        ("--precision", ",".join(precision), ENGINE.keys() >= set(precision), "Choose among fp32, fp16 and int8."),
        ("--fps", fps, fps is None or 0.1 <= fps < math.inf, "Give a camera's rate, such as 30."),
        ("--streams", streams, streams is None or 1 <= streams <= MAX_STREAMS, f"Choose 1 to {MAX_STREAMS}."),
        ("--seconds", seconds, 0 < seconds < math.inf, "Give a time above 0."),
        ("--plot", plot, not plot or Path(plot).suffix.lower() in plotting.SUFFIXES, "End it in .png, .svg or .pdf."),
        ("--images", images, data or not images, "It names the images of --data; add that."),
        ("--calib", calib, "int8" in precision or not calib, "It applies only with --precision int8."),
    ):
        if not valid:
            raise DetrtError(f"{flag} is {value}. {cure}")
    dataset = Dataset.load(data, images) if data else None
    labelled = list(dataset.images.values()) if dataset else []
    if plot:
        require_output(
            Path(plot),
            [*labelled, *(list_images([Path(source)]) if source and Path(source).is_dir() else []), Path(source or "")],
        )
    frames = _frames(source, labelled)
    frame_size = size_of(frames[0])
    recorded = [source] if source and Path(source).exists() else []
    calib = calib or recorded
    if dataset and "int8" in precision and not calib:  # no image may both calibrate a model and score it
        calib = labelled[::2]
        dataset = replace(dataset, images=dict(list(dataset.images.items())[1::2]))
        labelled = list(dataset.images.values())
        log.info("With no --calib, half the images of --data calibrate INT8, and the other half give each AP.")
    variants = variants_of(as_list(models), precision, backend, frame_size, size, calib)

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
                trials[len(rows) - 1] = Trial(opened, frames, fps, streams, Monitor(sensors))
        if not trials:
            raise DetrtError(str(variants[0].refused))
        _take_turns(list(trials.values()), seconds)
        for index, trial in trials.items():
            rows[index] |= trial.summary()
            if dataset:
                log.info("Measuring the AP of %s.", _title(variants[index]))
                categories = dataset.category_ids(trial.backend.manifest.labels)
                rows[index]["ap"] = Scored(dataset, categories, detect_all(trial.backend, labelled)).figures["ap"]
            if layers:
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


def _take_turns(trials: list[Trial], seconds: float) -> None:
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
