"""The options that decide what a run of fine-tuning learns, and where it runs. No PyTorch here."""

from dataclasses import dataclass
from typing import Annotated

from detrt.core.canvas import MAX_CANVAS_SIDE, STRIDE
from detrt.core.options import Option, Options, between, one_of, positive

Mirror = Annotated[bool | None, Option("", "Mirror half of the images. Default: unless a class has a side.")]
Seed = Annotated[int, Option("N", "Seeds the new weights, the order and the augmentation.", between(0, 2**63 - 1))]


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    epochs: Annotated[int, Option("N", "Passes over the data.", positive())] = 12
    time_limit: Annotated[
        float | None, Option("MINUTES", "Cut the epochs short, so that they all fit in this time.", positive())
    ] = None
    train_batch: Annotated[int, Option("N", "Images per step.", positive())] = 4
    lr: Annotated[float, Option("X", "The peak learning rate.", positive(1))] = 1e-4
    freeze_backbone: Annotated[bool, Option("", "Leave the backbone as it is.")] = False
    mirror: Mirror = None
    jitter: Annotated[bool, Option("", "Vary each image's scale, brightness, contrast and saturation.")] = False
    crop: Annotated[
        int | None,
        Option("N", "Train on crops of so many pixels, after scaling.", between(2 * STRIDE, MAX_CANVAS_SIDE)),
    ] = None
    average: Annotated[bool, Option("", "Validate and keep a running average of the weights.")] = True
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class SessionOptions(Options):
    """Those that may change when a run is resumed."""

    resume: Annotated[bool, Option("", "Go on with the same command's unfinished run.")] = False
    device: Annotated[
        str | None, Option("cuda|cpu", "Where to train. Default: the GPU, if PyTorch finds one.", one_of("cuda", "cpu"))
    ] = None
    amp: Annotated[bool, Option("", "Use mixed precision on a GPU.")] = True
