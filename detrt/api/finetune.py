"""Adapts a detector to the classes, or the size, of a labelled data set."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from detrt.api.arguments import FinetuneArguments
from detrt.api.export import CHECK_IMAGES_FROM_DATA, load_family, name_classes
from detrt.api.verb import verb
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.files import require_output
from detrt.datasets.coco import Dataset
from detrt.datasets.labels import given_labels
from detrt.export.preprocessing import find_preprocessing, reloaded
from detrt.families import ModelOptions
from detrt.training.options import TrainingOptions
from detrt.video.sources import read_image

log = logging.getLogger(__name__)


@verb(FinetuneArguments)
def finetune(arguments: FinetuneArguments) -> list[dict[str, Any]]:
    """Trains a copy of a model on labelled images, and writes its checkpoint.

    `model` is anything that `export_onnx` takes, and `labels` names the classes that it has now. Returns each epoch's
    `epoch`, `loss`, `ap` and `ap50`, starting with epoch 0, before any training.

    Example:
        history = finetune("detr-resnet-50", "parts/instances.json", "parts.pth", epochs=20)
    """
    model = arguments.model
    path = Path(arguments.path)
    weights = arguments.weights
    data = arguments.data
    images = arguments.images
    val = arguments.val
    val_images = arguments.val_images
    resume = arguments.resume
    plan = arguments.part(TrainingOptions)
    options = arguments.given(ModelOptions)
    if path.suffix.lower() in (".onnx", ".engine", ".safetensors", ".json"):
        raise DetrtError(f"The output is a PyTorch checkpoint, so name it {path.stem}.pth. Then: detrt export")
    if options.get("rpn_skip"):
        raise DetrtError("Fine-tuning trains every level of the RPN. Give --rpn-skip to the export.")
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
    device, dataset = choose_device(arguments.device), Dataset.load(data, images)
    training, validation = (dataset, Dataset.load(val, val_images or images)) if val else hold_out(dataset)
    if plan.mirror is None:
        if sided := sided_classes(dataset):
            log.info("No image is mirrored, since that would change these classes: %s.", ", ".join(sided))
        plan = replace(plan, mirror=not sided)
    load = functools.partial(load_family, model, Path(weights) if weights else None, arguments.allow_pickle)
    family = load(**options)
    name_classes(family, given_labels(arguments.labels), dataset.path)
    if family.own_call:
        family.own_call.require_same_result(map(read_image, list(training.images.values())[:CHECK_IMAGES_FROM_DATA]))
    if known_classes := training.categories_of(family.labels):
        family.open_settings -= {"short_side", "stretch"}  # training adapts it to any size
        found = find_preprocessing(family, load, options, training, known_classes, None, must_detect=False)
        family = reloaded(family, load, options, found)
    return run(family, training, validation, path, plan, device, mixed=arguments.amp and device == "cuda")
