"""One run of fine-tuning, from a loaded model to its checkpoint, by way of one that it can be resumed from."""

import hashlib
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.datasets.coco import Dataset
from detrt.evaluation.precision import Scored
from detrt.export.families import DetrFamily, Family
from detrt.export.saved import OWN_ARCHITECTURE_KEY
from detrt.training.data import Example, class_names, examples_of
from detrt.training.learners import Learner, learner_for
from detrt.training.loop import Loop
from detrt.training.options import TrainingOptions
from detrt.training.saving import configuration_of, save

log = logging.getLogger(__name__)

History = list[dict[str, Any]]  # each epoch's number, loss, ap and ap50; epoch 0 is before training


def partial_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}.partial{path.suffix}")


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise DetrtError("PyTorch finds no GPU. Check nvidia-smi and PyTorch's CUDA version, or give --device cpu.")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


def _learner(family: Family, data: Dataset) -> tuple[Learner, list[Example]]:
    names = class_names(data)
    class_ids = {category: index for index, category in enumerate(names, family.has_background)}
    known = {class_ids[id_]: old for old, id_ in data.categories_of(family.labels).items() if id_ in class_ids}
    learner, examples = learner_for(family, list(names.values()), known), examples_of(data, class_ids)
    log.info("The model will have %d class(es), of which %d start from one that it has.", len(names), len(known))
    if isinstance(family, DetrFamily):
        queries = family.model.config.queries
        if crowded := sum(len(example.classes) > queries for example in examples):
            log.warning("%d image(s) have more objects than DETR's %d queries. Cut them into tiles.", crowded, queries)
    return learner, examples


def _identity(loop: Loop, configuration: dict[str, Any]) -> dict[str, Any]:
    """What must be the same for a run to go on. Folders may move."""
    rows = [(each.path.name, each.xyxy.tolist(), each.classes.tolist()) for each in loop.examples]
    options = {f"--{name.replace('_', '-')}": value for name, value in asdict(loop.plan).items()}
    shapes = [list(tensor.shape) for tensor in loop.learner.model.state_dict().values()]
    parts = {"the data": rows, "the model or its settings": (configuration, shapes)}
    return options | {name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()}


def _resume(partial: Path, loop: Loop, identity: dict[str, Any]) -> History:
    try:
        content = torch.load(partial, map_location="cpu", weights_only=True)
        saved, history = content["training"]["identity"], content["training"]["history"]
    except Exception as error:  # each kind of damage raises its own kind
        raise DetrtError(f"{partial} is damaged, or is not from detrt finetune. Delete it to start again.") from error
    if changed := [name for name in identity if saved.get(name) != identity[name]]:
        before = ", ".join(
            f"{name} was {saved.get(name)}" if name[0] == "-" else f"{name} differed" for name in changed
        )
        raise DetrtError(f"{partial} is from another run: {before}. Repeat its command, or delete it to start again.")
    loop.learner.model.load_state_dict(content["model"])
    loop.restore(content["training"])
    log.info("Resuming after epoch %d.", len(history) - 1)
    return history


def run(
    family: Family, data: Dataset, val: Dataset, path: Path, plan: TrainingOptions, device: str, mixed: bool
) -> History:
    """Goes on from the partial checkpoint of `path`, if there is one."""
    torch.manual_seed(plan.seed)
    learner, examples = _learner(family, data)
    configuration, categories = configuration_of(family), val.category_ids(family.labels)
    if OWN_ARCHITECTURE_KEY in configuration:
        log.warning("The architecture is your own, so export it with: detrt export module:function --weights %s", path)
    loop, partial = Loop(learner, examples, plan, device, mixed), partial_of(path)
    identity = _identity(loop, configuration)
    history = _resume(partial, loop, identity) if partial.exists() else []
    log.info(
        "Training on %d images and validating on %d, at a short side of %d, on the %s%s.",
        *(len(examples), len(val.images), family.resize.short_side),
        *("CPU" if device == "cpu" else "GPU", " in mixed precision" * mixed),
    )
    for number in range(len(history), plan.epochs + 1):
        pace = Pace(0)
        try:
            loss = loop.epoch(number) if number else None
            figures = Scored(val, categories, loop.detect(examples_of(val, {}))).figures
        except torch.OutOfMemoryError as error:
            raise DetrtError("Out of memory. Lower --train-batch or --short-side, or add --freeze-backbone.") from error
        history.append({"epoch": number, "loss": loss, **{name: figures[name] or 0.0 for name in ("ap", "ap50")}})
        if 0 < number < plan.epochs:
            save(
                partial,
                learner.model,
                configuration,
                training=loop.state() | {"identity": identity, "history": history},
            )
        title = f"Epoch {number} of {plan.epochs}: loss {loss:.3f}," if number else "Before training:"
        log.info("%s AP %.1f, AP50 %.1f (%.0f s)", title, history[-1]["ap"], history[-1]["ap50"], pace.elapsed)
    if history[-1]["ap"] < history[0]["ap"] / 2:
        log.warning("Training has more than halved the AP. Lower --lr, or check the labels.")
    save(path, learner.model, configuration, history=history)
    partial.unlink(missing_ok=True)
    return history
