"""Errors that a user can mend."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from detrt import __version__
from detrt.core.masking import masked


class DetrtError(Exception):
    """Says what is wrong, where, and how to mend it. The CLI prints it without a traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(part) if isinstance(part, str) else part for part in args))


class GpuUnavailableError(DetrtError):
    """The GPU, its driver, a CUDA binding or TensorRT is missing or broken."""


class EngineError(DetrtError):
    """TensorRT cannot parse, build, load or run a model."""


def _requirement(extra: str) -> list[str]:
    """From wherever this detrt came, which pip records (PEP 610). On PyPI, the bare name is not ours."""
    from importlib.metadata import distributions

    home = Path(__file__).parents[2]
    if (home / "pyproject.toml").is_file():
        return ["-e", f"{home}[{extra}]"]
    record = next((found.read_text("direct_url.json") for found in distributions(name="detrt", path=[str(home)])), None)
    origin = json.loads(record or "{}")
    if vcs := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # older pip wants a host
        return [f"detrt[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    address = urlsplit(origin.get("url", "file:"))
    if address.scheme != "file":
        return [f"detrt[{extra}] @ {origin['url']}"]
    if address.path and Path(unquote(address.path)).exists():
        return [f"{unquote(address.path)}[{extra}]"]
    return [f"detrt[{extra}]=={__version__}"]  # this very Python has it, so pip only adds what the extra needs


def install_command(extra: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *_requirement(extra)])


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps late imports, so that a missing package names the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DetrtError(f"{purpose} needs {error.name}. Install it: {install_command(extra)}") from error
