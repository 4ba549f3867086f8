"""What a build says and writes when it fails, or when its engine cannot be checked. The GPU is emulated."""

import json
from importlib.util import find_spec
from pathlib import Path

import cv2
import pytest

from tests.doubles import bindings


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("killed", "memory ran out"),
        ("no plan", "no tactic fits"),
        ("empty capture", "on a repeated frame size"),
        ("wrong boxes", "failed its check against the FP32"),
    ],
)
def test_a_failed_build_explains_and_writes_nothing(detrt, machine, tiny_onnx, scenes, tmp_path, fault, message):
    (tmp_path / "a.engine").write_text("old")
    options = "--check", scenes / "0.png", "--precision", "fp32", "--no-plugins"
    done = detrt("build", tiny_onnx, "-o", "a.engine", *options, env=machine(DOUBLE_FAULT=fault), fails=True)
    assert message in done.stderr.splitlines()[-1]
    assert ("None of 2 builds passed" in done.stderr) == (fault != "killed")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_two_empty_results_do_not_pass_and_timings_are_reused_unless_damaged(detrt, machine, tiny_onnx, tmp_path):
    from tests.support import shapes

    cv2.imwrite(str(tmp_path / "blank.png"), shapes.awkward_frames()["blank"])
    env = machine(DOUBLE_LOG="log.json")
    for _ in range(2):
        done = detrt("build", tiny_onnx, "-o", "a.engine", "--check", "blank.png", env=env)
    assert done.stdout.endswith(": unchecked.\n")
    assert json.loads((tmp_path / "log.json").read_text())["timings"] == "timings"
    (timings,) = Path(env["DETRT_CACHE"]).glob("timing-*")
    timings.write_bytes(timings.read_bytes()[:-1] + b"?")
    detrt("build", tiny_onnx, "-o", "a.engine", "--check", "blank.png", env=env)
    assert json.loads((tmp_path / "log.json").read_text())["timings"] == ""
    assert "a.engine is unchecked" in detrt("run", "a.engine", "blank.png", env=env).stderr


def test_an_rtx_engine_from_elsewhere_is_checked_on_first_load(detrt, machine, tiny_onnx, scenes, tmp_path):
    bindings.require(find_spec("tensorrt_rtx"), "TensorRT-RTX is not installed")
    env, file, image = machine("rtx"), tmp_path / "a.engine.json", scenes / "0.png"
    no_gpu = env | {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        "unchecked"
        in detrt("build", tiny_onnx, "-o", "a.engine", "--check", scenes, "--target", "sm86", env=no_gpu).stdout
    )

    assert (
        "failed its check"
        in detrt("run", "a.engine", image, env=env | {"DOUBLE_FAULT": "wrong boxes"}, fails=True).stderr
    )
    assert "against the FP32 model: passed" in detrt("run", "a.engine", image, env=env).stderr
    assert (json.loads(file.read_text())["checked"], json.loads(file.read_text())["references"]) == (True, [])
    assert (
        f"and sm_89. Rebuild it: detrt build {tiny_onnx}"
        in detrt("run", "a.engine", image, env=env | {"HOST_CUDA_CAPABILITY": "89"}, fails=True).stderr
    )
    assert "On the CPU, run tiny.onnx" in detrt("run", "a.engine", image, fails=True).stderr


def test_a_missing_nvrtc_stops_a_build_at_once_with_the_cure(detrt, machine, tiny_onnx):
    env = machine()
    with Path(env["LD_LIBRARY_PATH"], "sitecustomize.py").open("a") as file:
        file.write("\nfrom cuda.bindings import nvrtc\ndef fail(*a): raise RuntimeError('no libnvrtc')")
        file.write("\nnvrtc.nvrtcCreateProgram = fail")
    assert "(no libnvrtc). Run: " in detrt("build", tiny_onnx, "-o", "a.engine", env=env, fails=True).stderr
