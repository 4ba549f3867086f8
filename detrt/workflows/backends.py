"""Chooses and opens the back end for a model file."""

import logging
from pathlib import Path

from detrt.cuda.launchers import kernels_for
from detrt.cuda.machine import has_nvidia_gpu, open_driver
from detrt.engines.library import load_library
from detrt.errors import DetrtError, GpuUnavailableError
from detrt.files import require_file
from detrt.runtime.backend import Backend
from detrt.runtime.cpu import CpuBackend
from detrt.workflows.cache import engine_for

log = logging.getLogger(__name__)


def choose_backend(model: str | Path, wanted: str | None) -> str:
    """With no wish, TensorRT if it works; a GPU that cannot be used is reported."""
    if wanted not in (None, "tensorrt", "cpu"):
        raise DetrtError(f"--backend is {wanted}. Choose tensorrt or cpu.")
    if _is_engine(Path(model)):
        if wanted == "cpu":
            raise DetrtError(f"{model} is a TensorRT engine. For the CPU, run the ONNX file that it came from.")
        return "tensorrt"
    if wanted == "cpu" or (wanted is None and not has_nvidia_gpu()):
        return "cpu"
    try:
        driver = open_driver()
        load_library()
        kernels_for(driver)
    except GpuUnavailableError as error:
        if wanted:
            raise GpuUnavailableError(f"Cannot use TensorRT. {error}") from error
        log.warning("This machine has an NVIDIA GPU, but detrt must use the much slower CPU. %s", error)
        return "cpu"
    return "tensorrt"


def _is_engine(path: Path) -> bool:
    return path.suffix.lower() == ".engine"


def open_backend(path: Path, kind: str) -> Backend:
    require_file(path)
    backend: Backend
    if kind == "cpu":
        backend = CpuBackend(path)
    else:
        from detrt.workflows.build import load_engine

        backend = load_engine(path if _is_engine(path) else engine_for(path))
    log.info("Running %s with %s.", path.name, backend.description)
    return backend
