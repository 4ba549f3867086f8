"""detrt run"""

from pathlib import Path
from typing import Annotated

import typer

from detrt.cli.options import BackendName, given, option

_SOURCES = (
    "Images, videos, folders, globs, a camera's index or device, csi://0, an rtsp:// or http:// stream, "
    "a GStreamer pipeline, or a .toml file that lists sources."
)
_OUTPUTS = (
    "An .mp4, .jsonl, .json (COCO) or image file, a folder/, or - for JSON Lines on stdout. "
    "Takes {source}, {time} and {frame}; may be repeated."
)


def run(
    model: Annotated[str, typer.Argument(help="An .onnx or .engine file, or a name such as detr-resnet-50.")],
    source: Annotated[list[str], typer.Argument(help=_SOURCES)],
    output: Annotated[list[str] | None, option("FILE", _OUTPUTS, "--output", "-o")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files that detrt did not write.")
    ] = False,
    ids: Annotated[Path | None, option("FILE", "A COCO file, whose image and category ids -o out.json takes.")] = None,
    conf: Annotated[
        float | None, option("X", "The lowest confidence to keep. Default: 0.5, or 0.05 with --ids.")
    ] = None,
    classes: Annotated[str | None, option("A,B", "Keep only these, by name or id.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Open a window; q closes it.")] = False,
    web: Annotated[bool, typer.Option("--web", help="Serve a page, /healthz and /metrics on 127.0.0.1:8080.")] = False,
    web_address: Annotated[
        str | None, option("[HOST:]PORT", "Serve them here instead. Beyond loopback, set DETRT_TOKEN.")
    ] = None,
    segment: Annotated[float | None, option("SECONDS", "Start a new recording this often.")] = None,
    resolution: Annotated[
        str | None, option("WxH", "Ask cameras for this size, and shrink larger frames to it.")
    ] = None,
    fps: Annotated[float | None, option("N", "Ask cameras for this rate, and thin faster sources to it.")] = None,
    flip: Annotated[str | None, option("HOW", "horizontal, vertical, or a clockwise turn: 90, 180, 270.")] = None,
    timeout: Annotated[float, option("SECONDS", "Reconnect after this long with no frame.")] = 10,
    wait: Annotated[bool, typer.Option("--wait", help="Keep trying if no camera opens at the start.")] = False,
    hardware: Annotated[bool, typer.Option(help="Decode RTSP on the GPU or the Jetson's decoder.")] = True,
    backend: BackendName = None,
    precision: Annotated[
        str | None, option("fp32|fp16|int8", "Default: int8 if calibrated, else fp16 on a GPU; safer if that fails.")
    ] = None,
) -> None:
    """Detect objects in images, videos, cameras and streams."""
    from detrt.runtime.capture.settings import Settings
    from detrt.workflows.run import run

    run(
        model,
        source,
        output or [],
        show,
        settings=Settings().updated(resolution=resolution, fps=fps, flip=flip, timeout=timeout, hardware=hardware),
        segment=segment,
        web=web_address or ("127.0.0.1:8080" if web else None),
        wait=wait,
        ids=ids,
        overwrite=overwrite,
        classes=None if classes is None else classes.strip(", ").split(","),
        backend=backend,
        precision=precision,
        **given(conf=conf),
    )
