"""The options that decide what a run of fine-tuning learns. No PyTorch here."""

from dataclasses import dataclass
from typing import Annotated

from detrt.core.options import Option, Options, between, positive


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    epochs: Annotated[int, Option("N", "Passes over the data.", positive())] = 12
    train_batch: Annotated[int, Option("N", "Images per step.", positive())] = 4
    lr: Annotated[float, Option("X", "The peak learning rate.", positive(1))] = 1e-4
    freeze_backbone: Annotated[bool, Option("", "Leave the backbone as it is.")] = False
    mirror: Annotated[bool | None, Option("", "Mirror half of the images. Default: unless a class has a side.")] = None
    seed: Annotated[int, Option("N", "Seeds the new head, the order and the mirroring.", between(0, 2**63 - 1))] = 0
