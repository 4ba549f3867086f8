"""detrt export"""

import re
from pathlib import Path
from typing import Annotated

import typer

from detrt.cli.options import Check
from detrt.errors import DetrtError


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX×](\d+)", text.strip())):
        raise DetrtError(f"--size is {text}. Write it as WIDTHxHEIGHT, such as 1344x800.")
    return int(match[1]), int(match[2])


def export(
    model: Annotated[str, typer.Argument(help="detr-resnet-50, fasterrcnn_resnet50_fpn, or a DETR's Hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="Your state dict for MODEL.")] = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Class names, one per line.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="The canvas. Default: 1344x800.")] = None,
    like: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Fit the canvas to this image, video or camera.")
    ] = None,
    short_side: Annotated[
        int | None, typer.Option(metavar="N", help="Scale frames to this short side. Default: the model's.")
    ] = None,
    batch: Annotated[int, typer.Option(metavar="N", help="Frames per inference.")] = 1,
    check: Check = None,
) -> None:
    """Export a model to ONNX, and check it against PyTorch."""
    from detrt.runtime.sources import Source
    from detrt.workflows.export import export_onnx
    from detrt.workflows.labels import read_labels
    from detrt.workflows.run import frame_size

    manifest = export_onnx(
        model,
        output,
        weights=weights,
        labels=read_labels(labels) if labels else None,
        size=_parse_size(size) if size else None,
        like=frame_size(Source.parse(like)) if like else None,
        short_side=short_side,
        batch=batch,
        check=check,
    )
    width, height = manifest.canvas
    state = "checked" if manifest.checked else "unchecked"
    print(f"Wrote {output}: {width}x{height}, {len(manifest.labels)} classes, {state}.")
