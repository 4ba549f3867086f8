"""Errors that a user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class DetrtError(Exception):
    """Says what is wrong, where, and how to mend it. The CLI prints it without a traceback."""


class GpuUnavailableError(DetrtError):
    """The GPU, its driver, a CUDA binding or TensorRT is missing or broken."""


class EngineError(DetrtError):
    """TensorRT cannot parse, build, load or run a model."""


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" (in the detrt checkout)'


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps late imports, so that a missing package names the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DetrtError(f"{purpose} needs {error.name}. Install it: {install_command(extra)}") from error
