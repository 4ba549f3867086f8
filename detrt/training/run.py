"""One run of fine-tuning, from a loaded model to its checkpoint."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.datasets.coco import Dataset
from detrt.evaluation.precision import Scored
from detrt.export.loaded import LoadedModel
from detrt.export.saved import OWN_ARCHITECTURE_KEY
from detrt.training.data import class_names, examples_of
from detrt.training.examples import Doubts
from detrt.training.learner import Learner
from detrt.training.loop import Loop
from detrt.training.options import TrainingOptions
from detrt.training.results import EpochResult, best_epoch
from detrt.training.resuming import PartialCheckpoint
from detrt.training.saving import configuration_of, save

log = logging.getLogger(__name__)


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise DetrtError("PyTorch finds no GPU. Check nvidia-smi and PyTorch's CUDA version, or give --device cpu.")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


def _new_learner(loaded: LoadedModel, learner_class: type[Learner], data: Dataset) -> tuple[Learner, dict[int, int]]:
    """Gives the model the classes of `data`, and returns their ids by category. Known ones keep their weights."""
    names = class_names(data)
    first_id = 1 if loaded.has_background else 0
    class_ids = {category: index for index, category in enumerate(names, first_id)}
    old_categories = data.categories_of(loaded.labels)
    known = {class_ids[category]: old_id for old_id, category in old_categories.items() if category in class_ids}
    learner = learner_class(loaded, list(names.values()), known)
    log.info("The model will have %d class(es), of which %d start from one that it has.", len(names), len(known))
    return learner, class_ids


def prepare_loop(
    loaded: LoadedModel,
    learner_class: type[Learner],
    data: Dataset,
    plan: TrainingOptions,
    device: str,
    amp: bool,
    doubts: Sequence[Doubts] = (),
    steps: int | None = None,
) -> Loop:
    """`doubts` has an entry for each image of `data`, and `steps` are those of an epoch."""
    if plan.crop and not learner_class.takes_crops:
        raise DetrtError(f"{loaded.source} learns from whole frames only. Leave out --crop.")
    torch.manual_seed(plan.seed)
    learner, class_ids = _new_learner(loaded, learner_class, data)
    examples = examples_of(data, class_ids)
    if doubts:
        examples = [replace(example, **its._asdict()) for example, its in zip(examples, doubts, strict=True)]
    learner.warn_of(examples)
    configuration = configuration_of(loaded)  # while the model is still on the CPU
    return Loop(learner, examples, plan, device, amp and device == "cuda", configuration, steps)


def train(loop: Loop, validation: Dataset, path: Path) -> list[EpochResult]:
    """Writes the best epoch's weights. It goes on from the partial checkpoint of `path`, if there is one."""
    loaded = loop.learner.loaded
    plan = loop.plan
    categories = validation.category_ids(loaded.labels)
    if OWN_ARCHITECTURE_KEY in loop.configuration:
        log.warning("The architecture is your own, so export it with: detrt export module:function --weights %s", path)
    partial = PartialCheckpoint(path, loop, validation)
    history = partial.restore()
    log.info(
        "Training on %d images and validating on %d, at a short side of %d, on the %s%s.",
        len(loop.examples),
        len(validation.images),
        loaded.resize.short_side,
        "CPU" if loop.device == "cpu" else "GPU",
        " in mixed precision" if loop.mixed else "",
    )

    clock = _EpochClock(plan, epochs_done=max(len(history) - 1, 0))
    for number in range(len(history), plan.epochs + 1):
        pace = Pace(0)
        with _explaining_memory():
            loss = loop.epoch(number, clock.seconds_for(number)) if number else None
            with clock.between_epochs():
                result = _validate(loop, validation, categories, history, loss)
                if 0 < number < plan.epochs:
                    partial.write(history)
        title = f"Epoch {number} of {plan.epochs}: loss {loss:.3f}," if number else "Before training:"
        log.info("%s AP %.1f, AP50 %.1f (%.0f s)", title, result["ap"], result["ap50"], pace.elapsed)

    best = best_epoch(history)
    if history[0]["ap"] >= 1 and best["ap"] < history[0]["ap"] / 2:
        log.warning("Training has more than halved the AP. Lower --lr, or check the labels.")
    log.info("Keeping epoch %d, of %d steps in all.", best["epoch"], loop.steps_taken)
    loop.weights.load(loop.best)
    save(path, loaded.model, loop.configuration, history=history)
    partial.path.unlink(missing_ok=True)
    return history


class _EpochClock:
    """Shares a time limit among the epochs. A resumed run gets the share of those that are left."""

    def __init__(self, plan: TrainingOptions, epochs_done: int) -> None:
        self._epochs = plan.epochs
        self._seconds = 60 * plan.time_limit * (1 - epochs_done / plan.epochs) if plan.time_limit else math.inf
        self._pace = Pace(0)
        self._between = 0.0

    def seconds_for(self, epoch: int) -> float:
        """For its steps. It always takes one."""
        share = (self._seconds - self._pace.elapsed) / (self._epochs - epoch + 1)
        return max(share - self._between, 1e-6)

    @contextmanager
    def between_epochs(self) -> Iterator[None]:
        pace = Pace(0)
        yield
        self._between = pace.elapsed


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DetrtError("Out of memory. Lower --train-batch or --short-side, or add --freeze-backbone.") from error


def _validate(
    loop: Loop, validation: Dataset, categories: dict[int, int], history: list[EpochResult], loss: float | None
) -> EpochResult:
    """Adds an epoch to the history, and keeps its weights if it is the best."""
    with loop.averaged():
        figures = Scored(validation, categories, loop.detect(examples_of(validation, {}))).figures
        result = EpochResult(epoch=len(history), loss=loss, ap=figures["ap"] or 0.0, ap50=figures["ap50"] or 0.0)
        history.append(result)
        if result["epoch"] and (not loop.best or best_epoch(history) is result):
            loop.best = loop.weights.copy("cpu")
    return result
