"""What a benchmark records of the machine that it ran on."""

import platform
import re
import resource
from pathlib import Path

from detrt import __version__
from detrt.cuda.machine import open_driver
from detrt.evaluation.results import MachineFacts
from detrt.evaluation.sensors.reading import Sensors
from detrt.runtime.cpu.session import usable_cores


def machine_facts(uses_gpu: bool, sensors: Sensors | None) -> MachineFacts:
    sensed = sensors.facts() if sensors else {}
    peak_host_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return MachineFacts(
        gpu=_gpu_name() if uses_gpu else None,
        cpu=_cpu_name(),
        cores=usable_cores(),
        peak_host_mb=peak_host_kib * 1024 / 1e6,
        detrt=__version__,
        python=platform.python_version(),
        driver=sensed.get("driver"),
        power_mode=sensed.get("power_mode"),
        energy_of=sensed.get("energy_of"),
    )


def _gpu_name() -> str:
    device = open_driver().device
    return f"{device.name} (sm_{device.capability})"


def _cpu_name() -> str | None:
    try:
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        return None
    return found[1] if found else None
