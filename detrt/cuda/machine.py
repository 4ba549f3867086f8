"""Finds this machine's GPU, or says why it cannot be used."""

import ctypes
import os
import re
import shutil
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from detrt.core.errors import GpuUnavailableError, install_command

if TYPE_CHECKING:  # it needs numpy, and the doctor must start without
    from detrt.cuda.driver import Driver

MIN_CAPABILITY = 75  # NVRTC 13 compiles for nothing older

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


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


def host_memory(root: Path = Path("/")) -> dict[str, int]:
    """The kernel's figures, in bytes, under its names: MemTotal, MemAvailable, SwapTotal and so on."""
    with suppress(OSError):
        return {
            name: int(size) << 10 for name, size in re.findall(r"(\w+): +(\d+) kB", (root / "proc/meminfo").read_text())
        }
    return {}


def usable_memory(driver: "Driver") -> int:
    """Where the GPU shares the host's memory, the driver counts the page cache as taken, though it gives way."""
    if driver.device.integrated:
        return max(driver.free_memory(), host_memory().get("MemAvailable", 0))
    return driver.free_memory()


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, which it tells even when it cannot start. None with no driver."""
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if not version.value:
        return None
    major, rest = divmod(version.value, 1000)
    return major, rest // 10


def install_advice() -> str:
    if is_jetson():
        return (
            "Install JetPack 6.1 or later (sudo apt install nvidia-jetpack), make the virtual environment "
            f"with --system-site-packages, and run: {install_command('jetson')}"
        )
    supported = driver_cuda()
    extra = "gpu-cu12" if supported and supported < (13, 0) else "gpu"
    return f"Run: {install_command(extra)}"


def _adapter() -> "type[Driver]":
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
def open_driver() -> "Driver":
    if not has_nvidia_gpu():
        raise GpuUnavailableError("This machine has no NVIDIA GPU.")
    try:
        driver = _adapter()()
    except GpuUnavailableError:
        raise
    except ImportError as error:
        raise GpuUnavailableError(f"No CUDA binding loads ({error}). {install_advice()}") from error
    except Exception as error:  # each binding has its own errors for a missing or mismatched driver
        cure = "Install or update it and reboot, until nvidia-smi lists the GPU. In a container, pass --gpus all."
        if is_jetson():
            cure = "Run sudo usermod -aG video,render $USER, and log in again. In a container, pass --runtime nvidia."
        raise GpuUnavailableError(f"The NVIDIA driver does not work ({error}). {cure}") from error
    if driver.device.capability < MIN_CAPABILITY:
        raise GpuUnavailableError(
            f"{driver.device.name} (sm_{driver.device.capability}) is too old: detrt needs sm_{MIN_CAPABILITY} or "
            "later, which begins with the GTX 16 and RTX 20 series, the T4 and the Jetson Orin. Use --backend cpu."
        )
    return driver
