"""Adapts a detector to the classes, or the size, of a labelled data set."""

from dataclasses import replace
from pathlib import Path

from detrt.api.arguments import FinetuneArguments
from detrt.api.given_model import load_for_training
from detrt.api.verb import verb
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.files import require_output
from detrt.datasets.coco import Dataset
from detrt.export.options import CheckpointOptions
from detrt.families import ModelOptions
from detrt.training.examples import may_mirror
from detrt.training.options import TrainingOptions
from detrt.training.results import EpochResult


@verb(FinetuneArguments)
def finetune(arguments: FinetuneArguments) -> list[EpochResult]:
    """Trains a copy of a model on labelled images, and writes its checkpoint.

    `model` is anything that `export_onnx` takes, and `labels` names the classes that it has now. Returns each epoch's
    `epoch`, `loss`, `ap` and `ap50`, starting with epoch 0, before any training. The checkpoint has the weights of the
    later epoch with the highest `ap`.

    Example:
        history = finetune("detr-resnet-50", "parts/instances.json", "parts.pth", epochs=20)
    """
    path = Path(arguments.path)
    if path.suffix.lower() in (".onnx", ".engine", ".safetensors", ".json"):
        raise DetrtError(f"The output is a PyTorch checkpoint, so name it {path.stem}.pth. Then: detrt export")
    if arguments.val_images and not arguments.val:
        raise DetrtError("--val-images names the images of --val. Add that.")
    with needs_extra("export", "Fine-tuning"):
        from detrt.training.data import hold_out
        from detrt.training.resuming import partial_of, require_resumable
        from detrt.training.run import choose_device, prepare_loop, train

    given = [arguments.model, arguments.weights, arguments.data, arguments.val]
    inputs = [Path(name) for name in given if isinstance(name, str | Path)]
    require_output(path, inputs)
    require_output(partial_of(path), inputs)
    require_resumable(path, arguments.resume)
    device = choose_device(arguments.device)

    training = Dataset.load(arguments.data, arguments.images)
    if arguments.val:
        validation = Dataset.load(arguments.val, arguments.val_images or arguments.images)
    else:
        training, validation = hold_out(training)
    plan = replace(arguments.part(TrainingOptions), mirror=may_mirror(arguments.mirror, training.categories.values()))
    loaded, learner_class = load_for_training(
        arguments.model, arguments.given(CheckpointOptions, ModelOptions), training
    )
    loop = prepare_loop(loaded, learner_class, training, plan, device, arguments.amp)
    return train(loop, validation, path)
