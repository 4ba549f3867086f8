"""The detrt command: its verbs, its messages and its exit status."""

import logging
import os
import sys
from typing import Annotated

import typer

from detrt import __version__
from detrt.cli.bench import bench
from detrt.cli.build import build
from detrt.cli.calibrate import calibrate
from detrt.cli.distill import distill
from detrt.cli.doctor import doctor
from detrt.cli.eval import evaluate
from detrt.cli.export import export
from detrt.cli.finetune import finetune
from detrt.cli.inspect import inspect
from detrt.cli.process import set_up_messages, stop_on_signals
from detrt.cli.run import run
from detrt.cli.tune import tune
from detrt.core.errors import DetrtError
from detrt.core.wording import keep_flags

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in (export, calibrate, tune, distill, build, run, evaluate, bench, inspect, finetune, doctor):
    app.command("eval" if verb is evaluate else None)(verb)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"detrt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show details and tracebacks.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Faster R-CNN, DETR and the newer DETRs, from a PyTorch checkpoint to live detection on TensorRT."""
    logging.getLogger("detrt").setLevel(logging.DEBUG if verbose else logging.INFO)
    from detrt.core.cache import clear_leftovers

    clear_leftovers()


def main() -> None:
    keep_flags()
    set_up_messages()
    stop_on_signals()
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # we report its failures ourselves
    try:
        app(prog_name="detrt")
    except (DetrtError, OSError, ImportError) as error:
        if logging.getLogger("detrt").isEnabledFor(logging.DEBUG):
            raise
        cure = ". For the cure, run: detrt doctor" if isinstance(error, ImportError) else ""
        sys.exit(f"error: {error}{cure}")
