import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from detrt.cuda import machine as cuda_machine
from detrt.doctor import host, video
from tests.doubles.host_driver import HostDriver
from tests.support.jetson import ORIN_NANO

TENSORRT = {"6": "10.3", "7": "10.16", None: "11.4"}[os.environ.get("REHEARSED_JETPACK")]


def states(done):
    return {topic.strip(): state for state, topic in re.findall(r"(?m)^(ok|note|problem) +(.{22})", done.stdout)}


def test_with_no_gpu_all_is_well_but_the_self_test_cannot_pass(detrt, tmp_path):
    done = detrt("doctor", "--json", "a.json")
    assert done.stdout.endswith("\nNo problems.\n")
    found = {finding["topic"]: finding for finding in json.loads((tmp_path / "a.json").read_text())}
    assert found.keys() >= {"Platform", "ONNX Runtime", "GPU", "TensorRT", "OpenCV: GStreamer", "Camera", "Encoder"}
    assert all(finding["cure"] for finding in found.values() if finding["state"] != "ok")
    assert states(detrt("doctor", "--selftest", fails=True)).items() >= {("Test: CPU", "ok"), ("Test: GPU", "problem")}


@pytest.mark.parametrize("tensorrt", [TENSORRT, pytest.param("real", marks=pytest.mark.gpu)])
def test_the_self_test_passes_with_no_pytorch(detrt, machine, tmp_path, tensorrt):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported torch')")
    env = machine(tensorrt, HOST_CUDA_CAPABILITY="87", HOST_CUDA_INTEGRATED="1", DETRT_TOKEN="hunter2")
    done = detrt("doctor", "--selftest", env=env)
    tests = {topic.removeprefix("Test: "): state for topic, state in states(done).items() if "Test" in topic}
    assert set(tests.values()) == {"ok"}
    assert tests.keys() >= {"resize", "NMS", "RoIAlign", "FP16, no plugins", "CUDA graph"}
    if tensorrt != "real":
        assert tests.keys() >= {"FP32, plugins", "FP16, plugins", "INT8, plugins"}
    report = (tmp_path / "detrt-selftest.txt").read_text()
    assert all(text in report for text in ("sm_", "TensorRT", "cuda-bindings", "is captured and replayed"))
    assert "hunter2" not in report
    assert f"{Path.home()}/" not in report


def test_the_self_test_sees_a_wrong_kernel(monkeypatch):
    from detrt.core.errors import DetrtError
    from detrt.cuda.launchers import kernel_source
    from detrt.doctor import kernel_tests

    source = kernel_source()
    for right, wrong in (
        ("* step - 0.5f", "* step"),
        ("- shared) > threshold", ") > threshold"),
        ("start = low;", "start = low - 0.5f;"),
    ):
        assert right in source
        source = source.replace(right, wrong)
    driver = HostDriver(source)
    monkeypatch.setattr(kernel_tests, "open_driver", lambda: driver)
    for test in kernel_tests.resize, kernel_tests.nms, kernel_tests.roi_align:
        with pytest.raises(DetrtError, match="differs from the CPU's"):
            test()


@pytest.mark.parametrize(
    ("fault", "test", "message"),
    [
        ("plugins crash", "_engine, folder, 'fp16', True", "SIGABRT"),
        ("synchronises", "_graph, folder, 'fp16-plugins.engine'", "cannot be captured"),
    ],
)
def test_a_failed_step_leaves_its_cause_in_the_report(machine, tmp_path, fault, test, message):
    script = f"""
import os; from functools import partial; from pathlib import Path
from detrt.doctor.checkup import report
from detrt.doctor.selftest import _attempt, _engine, _graph, write_samples
write_samples(folder := Path())
if {fault == "synchronises"}: _engine(folder, "fp16", True)
os.environ["DOUBLE_FAULT"] = {fault!r}
print(report(list(_attempt("Step", partial({test})))))"""
    text = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | machine(), text=True)
    assert text.startswith("problem  Step")
    assert message in text.partition("The last messages of Step")[2]


def test_each_broken_part_is_named_with_its_cure_and_a_crash_ends_nothing(detrt, machine, tmp_path):
    env = machine("import os; os.abort()", HOST_CUDA_INIT_ERROR="803")
    (tmp_path / "cv2.py").write_text("raise ImportError('numpy.core.multiarray failed to import')")
    done = detrt("doctor", "--selftest", "-o", "report.txt", env=env, fails=True)
    problems = [topic for topic, state in states(done).items() if state == "problem"]
    assert problems == ["GPU", "TensorRT", "OpenCV", "Test"]
    for cure in "Install or update it and reboot", "SIGABRT", 'install "numpy<2"', "4 problems":
        assert cure in done.stdout
    assert states(done)["Encoder"] == "ok"
    assert "SIGABRT" in (tmp_path / "report.txt").read_text()
    assert "run: detrt doctor" in detrt("run", "a.onnx", "a.jpg", fails=True).stderr


def test_a_broken_numpy_is_named_with_its_cure(detrt, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('libopenblas.so: cannot open')")
    done = detrt("doctor", fails=True)
    assert states(done).items() >= {("Platform", "ok"), ("numpy", "problem")}
    assert "--force-reinstall --no-deps numpy" in done.stdout


def jetson(root, monkeypatch, **changes):
    files = {"proc/device-tree/model": "NVIDIA Jetson Orin Nano\0", "var/lib/nvpmodel/status": "pmode:0000"}
    files |= {"proc/meminfo": "MemTotal: 7800000 kB\nMemAvailable: 2000000 kB\nSwapTotal: 0 kB"}
    for name, text in (ORIN_NANO | files | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for module in host, video:
        monkeypatch.setattr(module, "is_jetson", lambda: True)
    return {finding.topic: finding for finding in host.machine(root)}


def test_a_jetson_tells_its_release_power_mode_and_memory(tmp_path, monkeypatch):
    found = jetson(tmp_path, monkeypatch)
    assert str(found["JetPack"]).split(None, 2) == [
        "ok",
        "JetPack",
        "6.1 or 6.2 (Jetson Linux R36.4.3) on NVIDIA Jetson Orin Nano",
    ]
    assert (found["Power mode"].text, found["Power mode"].cure[-18:]) == ("15W", "sudo nvpmodel -m 2")
    assert "add swap" in found["Memory"].cure
    old = jetson(tmp_path, monkeypatch, **{"etc/nv_tegra_release": "# R36 (release), REVISION: 3.0"})["JetPack"]
    assert (old.state, old.text[:3], "JetPack 6.1 or later" in old.cure) == ("problem", "6.0", True)


def test_on_a_jetson_pips_opencv_and_a_missing_element_are_problems(tmp_path, monkeypatch):
    jetson(tmp_path, monkeypatch)
    (tmp_path / "gst-inspect-1.0").write_text('#!/bin/sh\n[ "$2" != nvv4l2decoder ]')
    (tmp_path / "gst-inspect-1.0").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("cv2.videoio_registry.hasBackend", lambda backend: False)
    wheel, element = (
        str(finding) for finding in video.opencv() if finding.state == "problem" and finding.topic != "Camera"
    )
    assert "uninstall opencv-python" in wheel
    assert re.search(r"lacks nvv4l2decoder\s+Run: sudo apt install nvidia-l4t-gstreamer", element)


def test_cameras_are_listed_by_the_name_that_run_takes(tmp_path, monkeypatch):
    nodes = {
        0: ("vi-output, imx219", 0),
        1: ("USB", 0),
        2: ("USB", errno.EINVAL),
        3: ("Taken", errno.EBUSY),
        10: ("Unplugged", 0),
    }
    for number, (name, _) in nodes.items():
        (tmp_path / f"sys/class/video4linux/video{number}").mkdir(parents=True)
        (tmp_path / f"sys/class/video4linux/video{number}/name").write_text(f"{name}\n")
    (tmp_path / "dev").mkdir()
    for number in range(4):
        (tmp_path / f"dev/video{number}").write_text(str(nodes[number][1]))

    def ioctl(device, *_):
        if number := int(os.read(device, 9)):
            raise OSError(number, "refused")

    monkeypatch.setattr("fcntl.ioctl", ioctl)
    assert [(finding.state, finding.text) for finding in video.cameras(tmp_path)] == [
        ("ok", "vi-output, imx219: give csi://0 as the source"),
        ("ok", "USB: give 1 as the source"),
        ("note", "Taken"),
        ("problem", "Unplugged"),
    ]


def test_a_jetsons_page_cache_counts_as_free_and_a_cards_memory_is_its_own(monkeypatch):
    monkeypatch.setattr(cuda_machine, "host_memory", lambda: {"MemAvailable": 7 << 30})
    for integrated, expected in (True, 7 << 30), (False, 6 << 30):
        with (driver := HostDriver(integrated=integrated)).current():
            assert cuda_machine.usable_memory(driver) == expected
