"""detrt build"""

from pathlib import Path
from typing import Annotated

import typer

from detrt.cli import options
from detrt.cli.options import Check, given, option


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file from detrt export.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The .engine file to write. Default: beside MODEL."),
    ] = None,
    precision: Annotated[
        str | None,
        option(
            "fp32|fp16|int8", "Of the weighted layers. Default: int8 if calibrated, else fp16; safer if that fails."
        ),
    ] = None,
    no_plugins: Annotated[
        bool, typer.Option("--no-plugins", help="Make a slower plan that loads without detrt.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="smXX", help="Build for this RTX card with TensorRT-RTX and no GPU.")
    ] = None,
    check: Check = None,
    calib: Annotated[
        list[str] | None, option("SOURCE", "Calibrate for INT8 on this folder, video or camera; may be repeated.")
    ] = None,
    frames: options.Frames = None,
    duration: options.Duration = None,
    method: options.Method = None,
    int8_share: options.Int8Share = None,
    max_drop: options.MaxDrop = None,
    data: options.GateData = None,
    images: options.Images = None,
) -> None:
    """Build a TensorRT engine, and check it against the FP32 model."""
    from detrt.engines.sidecar import sidecar_path
    from detrt.workflows.build import build_engine

    output = output or model.parent / f"{model.stem}.engine"
    more = given(
        frames=frames,
        duration=duration,
        method=method,
        int8_share=int8_share,
        max_drop=max_drop,
        data=data,
        images=images,
    )
    sidecar = build_engine(
        model, output, precision=precision, plugins=not no_plugins, target=target, check=check, calib=calib, **more
    )
    safer = f" ({sidecar.description})" if sidecar.safeguards or sidecar.failed_precision else ""
    print(f"Wrote {output}{safer} and {sidecar_path(output)}: {'checked' if sidecar.checked else 'unchecked'}.")
