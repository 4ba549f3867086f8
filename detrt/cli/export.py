"""detrt export"""

from pathlib import Path
from typing import Annotated, Any

from detrt.cli import options
from detrt.cli.model_options import Model, Output, with_model_options
from detrt.cli.options import option


@with_model_options
def export(
    settings: dict[str, Any],
    model: Model,
    output: Output,
    check: options.Check = None,
    data: Annotated[Path | None, option("FILE", "A COCO file, to find the preprocessing and measure AP.")] = None,
    images: options.Images = None,
    pyramid_channels: Annotated[int | None, option("N", "Faster R-CNN: narrow the pyramid. Needs --calib.")] = None,
    prune: Annotated[float | None, option("X", "Remove channels worth this share of the work. Needs --calib.")] = None,
    low_rank: Annotated[float | None, option("X", "Split 3x3 layers, to save this share. Needs --calib.")] = None,
    int8_share: Annotated[float | None, option("X", "The least share of the work in INT8. Needs --calib.")] = None,
    calib: Annotated[list[str] | None, option("SOURCE", "Typical frames to fit the model to; may be repeated.")] = None,
    frames: options.Frames = None,
    duration: options.Duration = None,
    target: Annotated[str | None, option("tensorrt|cpu", "What will run the INT8. Default: tensorrt.", "--for")] = None,
    max_drop: options.MaxDrop = None,
) -> None:
    """Export a model to ONNX, and check it against PyTorch."""
    from detrt.workflows.export import export_onnx

    settings |= options.given(
        pyramid_channels=pyramid_channels,
        prune=prune,
        low_rank=low_rank,
        int8_share=int8_share,
        calib=calib or None,
        frames=frames,
        duration=duration,
        target=target,
        max_drop=max_drop,
    )
    manifest = export_onnx(model, output, check=check, data=data, images=images, **settings)
    width, height = manifest.canvas
    if manifest.checked:
        state = "checked" if manifest.confirmed else "unconfirmed: it matches PyTorch only under the assumed settings"
    else:
        state = "unchecked"
    print(f"Wrote {output}: {width}x{height}, {state}.")
    if manifest.accuracy:
        print(f"AP {manifest.accuracy['ap']:.1f}, AP50 {manifest.accuracy['ap50']:.1f} on {data}")
