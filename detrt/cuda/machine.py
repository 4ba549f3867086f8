"""Finds this machine's GPU, or says why it cannot be used."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from detrt.cuda.driver import Driver
from detrt.errors import GpuUnavailableError, install_command

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def is_jetson() -> bool:
    return Path("/etc/nv_tegra_release").exists()


def has_nvidia_gpu() -> bool:
    """Whether there is hardware that the user means to use, working or not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return (
        is_jetson()
        or shutil.which("nvidia-smi") is not None
        or Path("/dev/nvidiactl").exists()
        or any(
            vendor.read_text().strip() == _NVIDIA_VENDOR
            and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
            for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
        )
    )


def install_advice() -> str:
    if is_jetson():
        return (
            "Install JetPack 6.1 or later (sudo apt install nvidia-jetpack), make the virtual environment "
            f"with --system-site-packages, and run: {install_command('jetson')}"
        )
    return f'Run {install_command("gpu")}; if nvidia-smi shows CUDA 12, use ".[gpu-cu12]".'


def _adapter() -> type[Driver]:
    choice = os.environ.get("DETRT_CUDA")
    if choice not in (None, "", "cuda-bindings", "pycuda"):
        raise GpuUnavailableError(f"DETRT_CUDA is {choice!r}. Set it to cuda-bindings or pycuda, or unset it.")
    has_bindings = find_spec("cuda") and find_spec("cuda.bindings")
    if choice == "pycuda" or (not choice and not has_bindings and find_spec("pycuda")):
        from detrt.cuda.pycuda_driver import PycudaDriver

        return PycudaDriver
    from detrt.cuda.bindings_driver import BindingsDriver

    return BindingsDriver


@cache
def open_driver() -> Driver:
    if not has_nvidia_gpu():
        raise GpuUnavailableError("This machine has no NVIDIA GPU.")
    try:
        return _adapter()()
    except GpuUnavailableError:
        raise
    except ImportError as error:
        raise GpuUnavailableError(f"No CUDA binding loads ({error}). {install_advice()}") from error
    except Exception as error:  # each binding has its own errors for a missing or mismatched driver
        raise GpuUnavailableError(
            f"The NVIDIA driver does not work ({error}). Install or update it and reboot, until nvidia-smi "
            "lists the GPU. In a container, pass --gpus all."
        ) from error
