"""A Jetson, through sysfs, with no need for root."""

import re
from pathlib import Path

from detrt.cuda.machine import host_memory
from detrt.evaluation.sensors.reading import Reading

# The rails that add up to the module's power: on the Nano and NX, on the AGX Orin, and on Thor.
_RAILS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"), ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"))


def _text(path: Path) -> str:
    try:
        return (path.read_bytes() or b"").decode(errors="replace").strip()  # a sensor that is off yields None
    except OSError:
        return ""


def _number(path: Path | None, unit: float = 1) -> float | None:
    text = _text(path) if path else ""
    return int(text) / unit if re.fullmatch(r"-?\d+", text) else None


def _gpu_temperature_file(classes: Path) -> Path | None:
    for zone_type in classes.glob("thermal/thermal_zone*/type"):
        if _text(zone_type).lower().startswith("gpu"):
            return zone_type.with_name("temp")
    return None


def _rail_label_files(classes: Path) -> dict[str, Path]:
    """Those of the rails that add up to this module's power, by the rail's name."""
    labels = {_text(path): path for path in classes.glob("hwmon/*/in[0-9]_label")}
    for names in _RAILS:
        if all(name in labels for name in names):
            return {name: labels[name] for name in names}
    return {}


def _throttle_state_files(classes: Path) -> list[Path]:
    """Those of the cooling devices that work by slowing a clock."""
    types = classes.glob("thermal/cooling_device*/type")
    return [path.with_name("cur_state") for path in types if re.match(r"devfreq|cpufreq|.*throttle-alert", _text(path))]


class Jetson:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        classes = root / "sys/class"
        self._clock = min(classes.glob("devfreq/*gpu*/cur_freq"), default=None)
        self._temperature = _gpu_temperature_file(classes)
        self._rails = _rail_label_files(classes)
        self._throttles = _throttle_state_files(classes)
        self._over_current_counts = {path: _number(path) for path in classes.glob("hwmon/*/oc[0-9]_event_cnt")}

    def power_modes(self) -> dict[str, str]:
        """The names of the power modes, by the number that nvpmodel takes."""
        return dict(re.findall(r"(?m)^< POWER_MODEL ID=(\d+) NAME=(\S+)", _text(self._root / "etc/nvpmodel.conf")))

    def facts(self) -> dict[str, str | None]:
        release = re.search(r"(R\d+).*?REVISION: ([\d.]+)", _text(self._root / "etc/nv_tegra_release"))
        mode = re.search(r"pmode:(\d+)", _text(self._root / "var/lib/nvpmodel/status"))
        names = self.power_modes()
        return {
            "driver": f"Jetson Linux {release[1]}.{release[2]}" if release else None,
            "power_mode": names.get(str(int(mode[1])), f"mode {int(mode[1])}") if mode else None,
            "energy_of": f"the module ({' + '.join(self._rails)})" if self._rails else None,
        }

    def read(self) -> Reading:
        memory = host_memory(self._root)
        return Reading(
            megahertz=_number(self._clock, 1e6),
            celsius=_number(self._temperature, 1000),
            watts=self._watts(),
            megabytes=(memory["MemTotal"] - memory["MemAvailable"]) / 1e6 if memory else None,
            throttling=self._throttling(),
        )

    def _throttling(self) -> frozenset[str] | None:
        if not (self._throttles or self._over_current_counts):
            return None
        causes = set()
        if any(_number(path) for path in self._throttles):
            causes.add("heat")
        if any(_number(path) != at_start for path, at_start in self._over_current_counts.items()):
            causes.add("over-current")
        return frozenset(causes)

    def _watts(self) -> float | None:
        if not self._rails:
            return None
        total = 0.0
        for label in self._rails.values():
            channel = label.name.removeprefix("in").removesuffix("_label")
            volts = _number(label.with_name(f"in{channel}_input"), 1000)
            amperes = _number(label.with_name(f"curr{channel}_input"), 1000)
            if volts is None or amperes is None:
                return None
            total += volts * amperes
        return total

    def joules(self) -> float | None:
        return None
