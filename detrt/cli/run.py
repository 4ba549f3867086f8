"""detrt run"""

from pathlib import Path
from typing import Annotated

import typer


def run(
    model: Annotated[str, typer.Argument(help="An .onnx or .engine file, or a name such as detr-resnet-50.")],
    source: Annotated[list[str], typer.Argument(help="Images, video files, or a camera index.")],
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .mp4, .jsonl or image file; may be repeated."),
    ] = None,
    conf: Annotated[float, typer.Option(help="The lowest confidence to keep.")] = 0.5,
    classes: Annotated[str | None, typer.Option(metavar="A,B", help="Keep only these, by name or id.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Open a window; q closes it.")] = False,
    backend: Annotated[
        str | None, typer.Option(metavar="tensorrt|cpu", help="Default: TensorRT if it works, else the CPU.")
    ] = None,
) -> None:
    """Detect objects in images, video files or a camera."""
    from detrt.workflows.run import run

    wanted = None if classes is None else classes.strip(", ").split(",")
    run(model, source, output or [], show, conf=conf, classes=wanted, backend=backend)
