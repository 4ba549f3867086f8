"""detrt finetune"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from detrt.cli import options
from detrt.cli.model_options import Model, with_model_options
from detrt.cli.options import option

_FOR_EXPORT = ("size", "like", "batch", "rpn_skip", "segments", "segment_threshold", "stuff")


@partial(with_model_options, without=_FOR_EXPORT)
def finetune(
    settings: dict[str, Any],
    model: Model,
    data: Annotated[Path, option("FILE", "A COCO instances file to train on.")],
    output: Annotated[Path, option("FILE", "The checkpoint to write.", "--output", "-o")],
    images: options.Images = None,
    val: Annotated[Path | None, option("FILE", "A COCO file to validate on. Default: an eighth of --data.")] = None,
    val_images: Annotated[Path | None, option("DIR", "The images of --val. Default: --images, or beside it.")] = None,
    epochs: Annotated[int | None, option("N", "Passes over the data. Default: 12.")] = None,
    train_batch: Annotated[int | None, option("N", "Images per step. Default: 4.")] = None,
    lr: Annotated[float | None, option("X", "The peak learning rate. Default: 0.0001.")] = None,
    freeze_backbone: Annotated[bool, typer.Option("--freeze-backbone", help="Leave the backbone as it is.")] = False,
    mirror: Annotated[
        bool | None, typer.Option(help="Mirror half of the images. Default: unless a class has a side.")
    ] = None,
    seed: Annotated[int | None, option("N", "Seeds the new head, the order and the mirroring. Default: 0.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the same command's unfinished run.")] = False,
    device: Annotated[str | None, option("cuda|cpu", "Default: the GPU, if PyTorch finds one.")] = None,
    amp: Annotated[bool, typer.Option(help="Use mixed precision on a GPU.")] = True,
) -> None:
    """Adapt a detector to your classes, or to a smaller input."""
    from detrt.workflows.finetune import finetune

    more = options.given(
        images=images,
        val=val,
        val_images=val_images,
        epochs=epochs,
        train_batch=train_batch,
        lr=lr,
        freeze_backbone=freeze_backbone,
        mirror=mirror,
        seed=seed,
        resume=resume,
        device=device,
        amp=amp,
    )
    first, *_, last = finetune(model, data, output, **more, **settings)
    change = ", ".join(f"{name.upper()} {first[name]:.1f} to {last[name]:.1f}" for name in ("ap", "ap50"))
    print(f"Wrote {output}. On the validation images: {change}.")
