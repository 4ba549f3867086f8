import sys
from types import SimpleNamespace

import pynvml
import pytest

from detrt.evaluation.sensors.jetson import Jetson
from detrt.evaluation.sensors.monitor import Monitor
from detrt.evaluation.sensors.nvml import Nvml
from detrt.evaluation.sensors.reading import Reading
from tests.support.jetson import ORIN_NANO


def test_a_jetson_is_read_from_its_files(tmp_path):
    assert Jetson(tmp_path).read() == Reading()
    assert set(Jetson(tmp_path).facts().values()) == {None}
    for name, text in ORIN_NANO.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    jetson = Jetson(tmp_path)
    assert list(jetson.facts().values()) == ["Jetson Linux R36.4.3", "MAXN_SUPER", "the module (VDD_IN)"]
    assert jetson.read() == Reading(918, 51.25, 12, 3072, frozenset())
    (tmp_path / "sys/class/hwmon/hwmon3/oc3_event_cnt").write_text("42")
    (tmp_path / "sys/class/thermal/cooling_device1/cur_state").write_text("1")
    assert jetson.read().throttling == {"heat", "over-current"}


def test_nvml_gives_what_the_card_supports_and_only_reads(monkeypatch):
    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    energy = iter([1000, 7000])
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetHandleByPciBusId": lambda bus: bus,
        "nvmlDeviceGetEnforcedPowerLimit": lambda gpu: 350_000,
        "nvmlDeviceGetClockInfo": lambda gpu, kind: 1700,
        "nvmlDeviceGetTemperature": unsupported,
        "nvmlDeviceGetPowerUsage": unsupported,
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=2e9),
        "nvmlDeviceGetCurrentClocksEventReasons": lambda gpu: (
            pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonGpuIdle
        ),
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: next(energy),
    }
    for name, answer in answers.items():  # each must exist; any other call finds no library, and gives None
        monkeypatch.setattr(pynvml, name, answer)
    monitor = Monitor(Nvml("0000:01:00.0"))
    with monitor.watching():
        pass
    assert monitor.sensors.facts()["power_mode"] == "350 W limit"
    assert monitor.summary(frames=4) == {
        "clock_mhz": {"min": 1700, "median": 1700, "max": 1700},
        "peak_celsius": None,
        "throttling": ["power cap"],
        "peak_gpu_mb": 2000,
        "joules_per_frame": 1.5,
    }


def test_without_a_counter_energy_is_power_times_time(monkeypatch):
    clock = iter([10.0, 12.0])
    monkeypatch.setattr(sys.modules[Monitor.__module__], "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monitor = Monitor(SimpleNamespace(read=lambda: Reading(watts=12), joules=lambda: None))
    with monitor.watching():
        pass
    assert monitor.summary(frames=60)["joules_per_frame"] == pytest.approx(0.4)
