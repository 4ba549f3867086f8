"""Adapts a detector to the classes, or the size, of a labelled data set."""

import functools
import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from detrt.errors import DetrtError, needs_extra
from detrt.evaluation.coco import Dataset
from detrt.files import require_output
from detrt.runtime.sources import read_image
from detrt.training.plan import Plan
from detrt.workflows.export import CHECK_IMAGES_FROM_DATA, load_family, name_classes
from detrt.workflows.labels import Labels, given_labels
from detrt.workflows.preprocessing import find_preprocessing, reloaded

log = logging.getLogger(__name__)


def finetune(
    model: Any,
    data: str | Path,
    path: str | Path,
    *,
    images: str | Path | None = None,
    val: str | Path | None = None,
    val_images: str | Path | None = None,
    weights: str | Path | None = None,
    labels: Labels | str | Path | None = None,
    allow_pickle: bool = False,
    resume: bool = False,
    device: str | None = None,
    amp: bool = True,
    **options: Any,
) -> list[dict[str, Any]]:
    """Trains a copy of `model`, which is anything that `export_onnx` takes, and writes its checkpoint to `path`.

    `labels` names the classes that it has now. `options` are the other flags of `detrt finetune`. Returns each
    epoch's `epoch`, `loss`, `ap` and `ap50`, starting with epoch 0, before any training.
    """
    path = Path(path)
    mirror = options.get("mirror")
    plan = Plan(**{field.name: options.pop(field.name) for field in fields(Plan) if field.name in options})
    if path.suffix.lower() in (".onnx", ".engine", ".safetensors", ".json"):
        raise DetrtError(f"The output is a PyTorch checkpoint, so name it {path.stem}.pth. Then: detrt export")
    if options.get("rpn_skip"):
        raise DetrtError("Fine-tuning trains every level of the RPN. Give rpn_skip to the export.")
    if val_images and not val:
        raise DetrtError("--val-images names the images of --val. Add that.")
    with needs_extra("export", "Fine-tuning"):
        from detrt.training.data import hold_out, sided_classes
        from detrt.training.run import choose_device, partial_of, run

    inputs, partial = (
        [Path(name) for name in (model, weights, data, val) if isinstance(name, str | Path)],
        partial_of(path),
    )
    for output in path, partial:
        require_output(output, inputs)
    if resume and not partial.exists():
        state = f"{path} is finished" if path.exists() else "Leave out --resume to start"
        raise DetrtError(f"There is no {partial} to resume from. {state}.")
    if partial.exists() and not resume:
        raise DetrtError(f"{partial} holds an unfinished run. Add --resume to go on with it, or delete it.")
    device, dataset = choose_device(device), Dataset.load(data, images)
    training, validation = (dataset, Dataset.load(val, val_images or images)) if val else hold_out(dataset)
    if mirror is None and (sided := sided_classes(dataset)):
        log.info("No image is mirrored, since that would change these classes: %s.", ", ".join(sided))
        plan = replace(plan, mirror=False)
    load = functools.partial(load_family, model, Path(weights) if weights else None, allow_pickle)
    family = load(**options)
    name_classes(family, given_labels(labels), dataset.path)
    if family.own_call:
        family.own_call.require_same_result(map(read_image, list(training.images.values())[:CHECK_IMAGES_FROM_DATA]))
    if known_classes := training.categories_of(family.labels):
        family.open_settings -= {"short_side", "stretch"}  # training adapts it to any size
        found = find_preprocessing(family, load, options, training, known_classes, None, must_detect=False)
        family = reloaded(family, load, options, found)
    return run(family, training, validation, path, plan, device, mixed=amp and device == "cuda")
