"""What `finetune` returns. No PyTorch here."""

from typing import TypedDict


class EpochResult(TypedDict):
    """The model after one epoch. Epoch 0 is before any training, and has no loss.

    Example:
        for epoch in finetune("detr-resnet-50", "instances.json", "parts.pth"):
            print(epoch["epoch"], epoch["ap"])
    """

    epoch: int
    loss: float | None
    ap: float  # on the validation images
    ap50: float
