"""The GPU, from its driver up to TensorRT."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING

from detrt.core.errors import GpuUnavailableError
from detrt.cuda.machine import driver_cuda, has_nvidia_gpu, install_advice, is_jetson, open_driver, usable_memory
from detrt.doctor.findings import Finding
from detrt.evaluation.sensors.monitor import find_sensors

if TYPE_CHECKING:
    from detrt.cuda.driver import Driver


def cuda() -> Iterator[Finding]:
    if not has_nvidia_gpu():
        cure = "If there is one, unset CUDA_VISIBLE_DEVICES; in a container, pass --gpus all."
        yield Finding("GPU", "no NVIDIA GPU is visible, so models run on the CPU", "note", cure)
        return
    from detrt.cuda.launchers import kernels_for  # late, since numpy may be what is broken

    supported = driver_cuda()
    up_to = f"for CUDA up to {supported[0]}.{supported[1]}" if supported else "libcuda.so.1 does not load"
    try:
        driver = open_driver()
    except GpuUnavailableError:
        yield Finding("Driver", up_to, "ok" if supported else "note")
        raise
    with driver.current():
        memory = usable_memory(driver) / (1 << 30)
    yield Finding("GPU", f"{driver.device.name}, sm_{driver.device.capability}, {memory:.1f} GB free")
    sensors = find_sensors(gpu=True)
    facts = sensors.facts() if sensors else {}
    yield Finding("Driver", f"{facts.get('driver') or 'of unknown version'}, {up_to}")
    if not is_jetson():
        yield Finding("Power mode", facts.get("power_mode") or "unknown")
    yield _binding(driver, supported)
    try:
        kernels_for(driver)
    except GpuUnavailableError as error:
        yield Finding("CUDA kernels", str(error), "problem")
    else:
        yield Finding("CUDA kernels", "compile and load")


def _binding(driver: "Driver", supported: tuple[int, int] | None) -> Finding:
    version = ""
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version(driver.binding)
    text = f"{driver.binding} {version}"
    if driver.binding == "pycuda":
        return Finding("CUDA binding", f"{text}, which has no CUDA graphs", "note", install_advice())
    if version and supported and int(version.partition(".")[0]) > supported[0]:
        return Finding("CUDA binding", f"{text} is for a newer CUDA than the driver's", "problem", install_advice())
    return Finding("CUDA binding", text)


def tensorrt() -> Iterator[Finding]:
    from detrt.engines.library import load_library

    try:
        library = load_library()
    except GpuUnavailableError:
        if has_nvidia_gpu():
            raise
        yield Finding("TensorRT", "not in use")
        return
    try:
        driver = open_driver()
    except GpuUnavailableError:  # reported already
        yield Finding("TensorRT", f"{library}, with no GPU to try it on")
        return
    with driver.current():
        library.start(library.api.Runtime)
    yield Finding("TensorRT", f"{library}{'' if library.has_plugins else ', which has no plugins'}")
