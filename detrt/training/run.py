"""One run of fine-tuning, from a loaded model to its checkpoint."""

import logging
from pathlib import Path

import torch

from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.datasets.coco import Dataset
from detrt.evaluation.precision import Scored
from detrt.export.loaded import LoadedModel
from detrt.export.saved import OWN_ARCHITECTURE_KEY
from detrt.training.data import class_names, examples_of
from detrt.training.learner import Learner
from detrt.training.loop import Loop
from detrt.training.options import TrainingOptions
from detrt.training.results import EpochResult
from detrt.training.resuming import PartialCheckpoint
from detrt.training.saving import configuration_of, save

log = logging.getLogger(__name__)


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise DetrtError("PyTorch finds no GPU. Check nvidia-smi and PyTorch's CUDA version, or give --device cpu.")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


def prepare_loop(
    loaded: LoadedModel, learner_class: type[Learner], data: Dataset, plan: TrainingOptions, device: str, amp: bool
) -> Loop:
    """Gives the model the classes of `data`. Those that it has already keep their weights."""
    torch.manual_seed(plan.seed)
    names = class_names(data)
    first_id = 1 if loaded.has_background else 0
    class_ids = {category: index for index, category in enumerate(names, first_id)}
    old_categories = data.categories_of(loaded.labels)
    known = {class_ids[category]: old_id for old_id, category in old_categories.items() if category in class_ids}
    learner = learner_class(loaded, list(names.values()), known)
    log.info("The model will have %d class(es), of which %d start from one that it has.", len(names), len(known))
    examples = examples_of(data, class_ids)
    learner.warn_of(examples)
    configuration = configuration_of(loaded)  # while the model is still on the CPU
    return Loop(learner, examples, plan, device, mixed=amp and device == "cuda", configuration=configuration)


def train(loop: Loop, validation: Dataset, path: Path) -> list[EpochResult]:
    """Goes on from the partial checkpoint of `path`, if there is one."""
    loaded = loop.learner.loaded
    categories = validation.category_ids(loaded.labels)
    if OWN_ARCHITECTURE_KEY in loop.configuration:
        log.warning("The architecture is your own, so export it with: detrt export module:function --weights %s", path)
    partial = PartialCheckpoint(path, loop)
    history = partial.restore()
    log.info(
        "Training on %d images and validating on %d, at a short side of %d, on the %s%s.",
        len(loop.examples),
        len(validation.images),
        loaded.resize.short_side,
        "CPU" if loop.device == "cpu" else "GPU",
        " in mixed precision" if loop.mixed else "",
    )

    for number in range(len(history), loop.plan.epochs + 1):
        pace = Pace(0)
        result = _run_epoch(loop, number, validation, categories)
        history.append(result)
        if 0 < number < loop.plan.epochs:
            partial.write(history)
        title = f"Epoch {number} of {loop.plan.epochs}: loss {result['loss']:.3f}," if number else "Before training:"
        log.info("%s AP %.1f, AP50 %.1f (%.0f s)", title, result["ap"], result["ap50"], pace.elapsed)

    if history[-1]["ap"] < history[0]["ap"] / 2:
        log.warning("Training has more than halved the AP. Lower --lr, or check the labels.")
    save(path, loaded.model, loop.configuration, history=history)
    partial.path.unlink(missing_ok=True)
    return history


def _run_epoch(loop: Loop, number: int, validation: Dataset, categories: dict[int, int]) -> EpochResult:
    """Epoch 0 only validates."""
    try:
        loss = loop.epoch(number) if number else None
        found = loop.detect(examples_of(validation, {}))
    except torch.OutOfMemoryError as error:
        raise DetrtError("Out of memory. Lower --train-batch or --short-side, or add --freeze-backbone.") from error
    figures = Scored(validation, categories, found).figures
    return {"epoch": number, "loss": loss, "ap": figures["ap"] or 0.0, "ap50": figures["ap50"] or 0.0}
