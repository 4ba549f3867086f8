"""Adapts a detector to the classes, or the size, of a labelled data set."""

from pathlib import Path
from typing import TYPE_CHECKING

from detrt.api.arguments import FinetuneArguments
from detrt.api.export import CHECK_IMAGES_FROM_DATA
from detrt.api.given_model import GivenModel
from detrt.api.verb import verb
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.files import require_output
from detrt.datasets.coco import Dataset
from detrt.export.options import CheckpointOptions
from detrt.families import ModelOptions
from detrt.families.identify import family_named
from detrt.training.options import TrainingOptions
from detrt.training.results import EpochResult
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel
    from detrt.training.learner import Learner


@verb(FinetuneArguments)
def finetune(arguments: FinetuneArguments) -> list[EpochResult]:
    """Trains a copy of a model on labelled images, and writes its checkpoint.

    `model` is anything that `export_onnx` takes, and `labels` names the classes that it has now. Returns each epoch's
    `epoch`, `loss`, `ap` and `ap50`, starting with epoch 0, before any training.

    Example:
        history = finetune("detr-resnet-50", "parts/instances.json", "parts.pth", epochs=20)
    """
    path = Path(arguments.path)
    if path.suffix.lower() in (".onnx", ".engine", ".safetensors", ".json"):
        raise DetrtError(f"The output is a PyTorch checkpoint, so name it {path.stem}.pth. Then: detrt export")
    if arguments.val_images and not arguments.val:
        raise DetrtError("--val-images names the images of --val. Add that.")
    with needs_extra("export", "Fine-tuning"):
        from detrt.training.data import hold_out, with_mirroring_settled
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
    plan = with_mirroring_settled(arguments.part(TrainingOptions), training)
    loaded, learner_class = _load(arguments, training)
    loop = prepare_loop(loaded, learner_class, training, plan, device, arguments.amp)
    return train(loop, validation, path)


def _load(arguments: FinetuneArguments, training: Dataset) -> tuple["LoadedModel", type["Learner"]]:
    """The model, with the preprocessing that suits the classes it knows, and its family's learner."""
    given = GivenModel(arguments.model, arguments.given(CheckpointOptions, ModelOptions), training)
    loaded = given.loaded
    family = family_named(loaded.family)
    if family.learner is None:
        raise DetrtError(f"detrt cannot fine-tune a {family.title}. Train it with its own library, and export that.")
    learner_class = family.learner.load()
    learner_class.require_trainable(loaded)

    loaded.require_same_as_live(map(read_image, list(training.images.values())[:CHECK_IMAGES_FROM_DATA]))
    if known_classes := training.categories_of(loaded.labels):
        loaded.open_settings -= {"short_side", "stretch"}  # training adapts it to any size
        given.fit_preprocessing(training, known_classes, None, must_detect=False)
    return given.loaded, learner_class
