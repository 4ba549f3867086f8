"""What `finetune` returns. No PyTorch here."""

from collections.abc import Sequence
from typing import TypedDict


class _Marks(TypedDict, total=False):
    other_validation: bool  # it was measured before the run was resumed with other validation images


class EpochResult(_Marks):
    """The model after one epoch. Epoch 0 is before any training, and has no loss.

    Example:
        for epoch in finetune("detr-resnet-50", "instances.json", "parts.pth"):
            print(epoch["epoch"], epoch["ap"])
    """

    epoch: int
    loss: float | None
    ap: float  # on the validation images
    ap50: float


def best_epoch(history: Sequence[EpochResult]) -> EpochResult:
    """The one whose weights are kept: of those after some training, the last with the highest AP."""
    comparable = [epoch for epoch in history[1:] if not epoch.get("other_validation")]
    return max(reversed(comparable), key=lambda epoch: epoch["ap"])
