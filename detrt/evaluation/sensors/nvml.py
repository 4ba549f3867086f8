"""A desktop or server GPU, through NVML."""

from collections.abc import Callable
from typing import Any

from detrt.evaluation.sensors.reading import Reading

_CAUSES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Nvml:
    def __init__(self, bus_id: str) -> None:
        import pynvml

        self._api = pynvml
        self._ask(pynvml.nvmlInit)
        self._gpu = self._ask(pynvml.nvmlDeviceGetHandleByPciBusId, bus_id)

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except self._api.NVMLError:  # which queries are supported differs from card to card
            return None

    def _get(self, name: str, *args: Any) -> Any:
        """The answer of nvmlDeviceGet`name` for this GPU, or None."""
        if self._gpu is None:
            return None
        return self._ask(getattr(self._api, f"nvmlDeviceGet{name}"), self._gpu, *args)

    def facts(self) -> dict[str, str | None]:
        milliwatts = self._get("EnforcedPowerLimit")
        return {
            "driver": self._ask(self._api.nvmlSystemGetDriverVersion),
            "power_mode": f"{milliwatts / 1000:.0f} W limit" if milliwatts else None,
            "energy_of": "the graphics card",
        }

    def read(self) -> Reading:
        milliwatts = self._get("PowerUsage")
        memory = self._get("MemoryInfo")
        reasons = self._get("CurrentClocksEventReasons")
        causes = None if reasons is None else frozenset(cause for bit, cause in _CAUSES.items() if reasons & bit)
        return Reading(
            megahertz=self._get("ClockInfo", self._api.NVML_CLOCK_SM),
            celsius=self._get("Temperature", self._api.NVML_TEMPERATURE_GPU),
            watts=None if milliwatts is None else milliwatts / 1000,
            megabytes=None if memory is None else memory.used / 1e6,
            throttling=causes,
        )

    def joules(self) -> float | None:
        millijoules = self._get("TotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1000
