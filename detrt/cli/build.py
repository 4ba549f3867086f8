"""detrt build"""

from pathlib import Path
from typing import Annotated

import typer

from detrt.cli.options import Check


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file from detrt export.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The .engine file to write. Default: beside MODEL."),
    ] = None,
    precision: Annotated[str, typer.Option(metavar="fp32|fp16", help="Of the weighted layers.")] = "fp16",
    no_plugins: Annotated[
        bool, typer.Option("--no-plugins", help="Make a slower plan that loads without detrt.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="smXX", help="Build for this RTX card with TensorRT-RTX and no GPU.")
    ] = None,
    check: Check = None,
) -> None:
    """Build a TensorRT engine, and check it against the FP32 model."""
    from detrt.engines.sidecar import sidecar_path
    from detrt.workflows.build import build_engine

    output = output or model.parent / f"{model.stem}.engine"
    sidecar = build_engine(model, output, precision=precision, plugins=not no_plugins, target=target, check=check)
    print(f"Wrote {output} and {sidecar_path(output)}: {'checked' if sidecar.checked else 'unchecked'}.")
