"""`tune`: the fastest variant of a model within an accuracy budget, or the most accurate within a latency."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from detrt.api.arguments import TuneArguments
from detrt.api.given_model import CHECK_IMAGES_FROM_DATA
from detrt.api.models.backends import choose_backend
from detrt.api.models.origin import Origin
from detrt.api.models.stopwatch import stopwatch_for
from detrt.api.verb import verb
from detrt.core.cache import scratch_folder
from detrt.core.errors import DetrtError
from detrt.core.options import as_flags, as_list
from detrt.core.progress import Pace
from detrt.datasets.coco import load_if_labelled
from detrt.datasets.sampling import evenly, paths_of, sampled
from detrt.datasets.split import MIN_FRAMES, split
from detrt.evaluation.checks import CheckFailedError, warn_of_poor_fit
from detrt.evaluation.verdict import held_out_frames
from detrt.export.options import CanvasOptions, CheckpointOptions
from detrt.families import ModelOptions
from detrt.tuning.levers import Levers
from detrt.tuning.options import Goal
from detrt.tuning.report import describe, page
from detrt.tuning.results import TuneResult
from detrt.tuning.trials import Trials
from detrt.tuning.tuner import Tuner
from detrt.tuning.written import TuningFiles

log = logging.getLogger(__name__)


@verb(TuneArguments)
def tune(arguments: TuneArguments) -> TuneResult:
    """Writes the fastest variant within an accuracy budget, with a report beside it. Returns what `--json` writes.

    Example:
        result = tune("person.pth", "instances.json", "tuned.onnx", max_drop=1.0)
        print(result["chosen"])
    """
    clock = Pace(0)
    files = TuningFiles(Path(arguments.path), Path(arguments.keep_front) if arguments.keep_front else None)
    files.require_writable([Path(arguments.model)] if isinstance(arguments.model, str | Path) else [])
    target, can_time = _target_for(arguments)
    dataset = load_if_labelled(arguments.data, arguments.images)
    sources = sorted(dataset.images.values()) if dataset else as_list(arguments.data)

    with ExitStack() as stack:
        sampling = sampled(sources, arguments.frames, arguments.duration, MIN_FRAMES, stills=dataset is not None)
        samples = stack.enter_context(sampling)
        folder = stack.enter_context(scratch_folder())
        parts = split(samples)
        choosing = paths_of(parts.fitting)
        labelled = dataset.only(choosing) if dataset else None
        few = evenly(choosing, CHECK_IMAGES_FROM_DATA)

        options = arguments.given(CheckpointOptions, CanvasOptions, ModelOptions)
        origin = Origin(arguments.model, options, folder, few, dataset.path if dataset else None, labelled)
        warn_of_poor_fit(origin.manifest, [sample.size for source in samples for sample in source])
        stopwatch = stack.enter_context(closing(stopwatch_for(origin.path, target, few))) if can_time else None

        log.info("Choosing on %d frames, and keeping %d for the verdict.", len(choosing), len(parts.held_out))
        trials = Trials(origin, labelled or choosing, target, stopwatch, folder)
        tuner = Tuner(origin, trials, held_out_frames(parts, dataset), arguments)
        heads, trunk = origin.ladders()
        chosen = tuner.run(heads, trunk, seconds=60 * arguments.time_limit - clock.elapsed)

        result = describe(
            tuner.search,
            chosen,
            arguments,
            model=origin.manifest.source,
            timed_on=stopwatch.description if stopwatch else None,
            report=files.report,
            export_flags=partial(_export_flags, origin, target),
        )
        files.write_report(page(result))
        if files.front_folder:
            files.write_front([trials.file(trial.levers) for trial in tuner.search.front])
        if chosen is None or chosen.judgement.verdict == "failed":
            raise CheckFailedError(f"{' '.join(result['summary'])} {files.model} was not written; see {files.report}.")
        files.write_model(trials.file(chosen.trial.levers))
    return result


def _target_for(goal: Goal) -> tuple[str, bool]:
    """The back end to tune for, and whether this machine has it."""
    at_hand = "cpu" if goal.target == "cpu" else choose_backend("", None)
    target = goal.target or at_hand
    if target == at_hand:
        return target, True
    if goal.max_latency:
        raise DetrtError("--max-latency needs the device, and this machine has no TensorRT. Use --keep-front instead.")
    log.warning("There is no TensorRT here to time on, so variants are ranked by multiply-adds.")
    return target, False


def _export_flags(origin: Origin, target: str, levers: Levers) -> str:
    """What `detrt export` needs to make a variant, beside the user's own options and data."""
    preprocessing = {name: value for name, value in origin.found.items() if name not in levers}
    flags = [as_flags(preprocessing), as_flags(levers)]
    if "short_side" in levers:
        width, height = origin.canvas(levers)
        flags.append(f"--size {width}x{height}")
    if "int8_share" in levers:
        flags.append(f"--for {target}")
    return " ".join(filter(None, flags))
