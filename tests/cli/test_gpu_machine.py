"""The unmodified command on a machine with a GPU: an emulated one for each TensorRT, and the real one."""

import json
import re

import pytest

from detrt.core.detections import Detections
from detrt.core.errors import install_command
from detrt.core.matching import ENGINE, compare
from tests.support.commands import lines


def assert_agrees_with_the_cpu(detrt, tiny_onnx, clip, folder):
    detrt("run", tiny_onnx, clip, "--conf", "0.1", "-o", "cpu.jsonl")
    sides = [
        [Detections.from_records(line["detections"], ()) for line in lines(folder / name)]
        for name in ("cpu.jsonl", "gpu.jsonl")
    ]
    agreement = compare(zip(*sides, strict=True), ENGINE["fp16"])
    assert agreement.verdict == "passed", str(agreement)


def real(*values):
    return pytest.param("real", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("tensorrt", "binding", "options"),
    [
        ("10.3", "cuda-bindings", []),
        ("10.3", "cuda-bindings", ["--precision", "fp32"]),
        ("10.16", "cuda-bindings", ["--no-plugins"]),
        ("11.4", "pycuda", ["--precision", "fp32"]),
        ("11.4", "cuda-bindings", []),
        ("11.5", "cuda-bindings", []),
        real("cuda-bindings", []),
        real("cuda-bindings", ["--precision", "fp32"]),
        real("cuda-bindings", ["--no-plugins"]),
        real("pycuda", []),
    ],
)
def test_build_check_and_run(detrt, machine, tiny_onnx, scenes, clip, tmp_path, tensorrt, binding, options):
    env = machine(tensorrt, DETRT_CUDA=binding, DOUBLE_LOG="log.json")
    built = detrt("build", tiny_onnx, "-o", "a.engine", "--check", scenes, *options, env=env)
    assert built.stdout.endswith(": checked.\n")
    assert "warning" not in built.stderr
    ran = detrt("run", "a.engine", clip, "--conf", "0.1", "-o", "gpu.jsonl", env=env)
    assert "with TensorRT" in ran.stderr
    assert_agrees_with_the_cpu(detrt, tiny_onnx, clip, tmp_path)
    if tensorrt != "real":
        assert ("plain launches" in ran.stderr) == (binding == "pycuda")
        by_flags, half = tensorrt == "10.3", "fp32" not in options
        half_graph = half and not by_flags
        assert json.loads((tmp_path / "log.json").read_text()) == {
            "WORKSPACE": 3 << 30,
            "timings": "",
            "flags": ["FP16", "OBEY_PRECISION_CONSTRAINTS"] if by_flags and half else [],
            "strongly_typed": not by_flags,
            "half_weights": half_graph,
            "layouts": [] if "--no-plugins" in options else ["HWC8" if half_graph else "HWC", "LINEAR"],
        }


@pytest.mark.parametrize("tensorrt", ["10.3", "11.4", real()])
def test_an_int8_build_reports_its_layers_and_its_time(
    detrt, machine, tiny_onnx, tiny_int8, labelled, tmp_path, tensorrt
):
    env = machine(tensorrt, DOUBLE_LOG="log.json")
    by_flags, check = tensorrt == "10.3", labelled.with_name("01.png")
    model = (
        [tiny_int8, "--check", check]
        if by_flags
        else [tiny_onnx, "--precision", "int8", "--calib", labelled.parent, "--no-plugins"]
    )
    built = detrt("build", *model, "-o", "a.engine", env=env)
    assert built.stdout.endswith(": checked.\n")
    assert re.search(r"Layers built: .*\d+ INT8", built.stderr)
    assert re.search(r"Layers built: .*\d+ FP16", built.stderr)
    assert re.search(r"INT8 [\d.]+ ms, FP16 [\d.]+ ms", built.stderr)
    assert "(INT8)" in detrt("run", "a.engine", check, env=env).stderr
    if tensorrt != "real":
        int8, fp16 = (json.loads((tmp_path / name).read_text()) for name in ("log.json.int8", "log.json"))
        assert int8["flags"] == (["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"] if by_flags else [])
        assert int8["strongly_typed"] == int8["half_weights"] == (not by_flags)
        assert "INT8" not in fp16["flags"]


@pytest.mark.parametrize(
    ("tensorrt", "binding"),
    [("10.3", "cuda-bindings"), ("11.4", "pycuda"), ("11.5", "cuda-bindings"), real("cuda-bindings")],
)
def test_bench_times_each_stage_and_layer(detrt, machine, tiny_onnx, clip, tmp_path, tensorrt, binding):
    options = "--source", clip, "--seconds", "0.1", "--layers", "--json", "a.json"
    detrt("bench", tiny_onnx, *options, env=machine(tensorrt, DETRT_CUDA=binding))
    result = json.loads((tmp_path / "a.json").read_text())
    (row,) = result["results"]
    assert (row["precision"], "sm_" in result["machine"]["gpu"]) == ("fp16", True)
    assert list(row["stages_ms"]) == ["upload", "resize", "inference", "download", "drawing"]
    assert all(stage["p50"] > 0 for stage in row["stages_ms"].values())
    assert row["layers"][0]["ms"] > row["layers"][-1]["ms"]


def test_eval_takes_an_onnx_file_through_its_engine(detrt, machine, tiny_onnx, labelled, tmp_path):
    data = json.loads(labelled.read_text())
    (tmp_path / "few.json").write_text(json.dumps(data | {"images": data["images"][:8]}))
    arguments = "eval", tiny_onnx, "--data", "few.json", "--images", labelled.parent, "--json"
    assert "with TensorRT" in detrt(*arguments, "gpu.json", env=machine()).stderr
    detrt(*arguments, "cpu.json")
    gpu, cpu = (json.loads((tmp_path / name).read_text())["ap"] for name in ("gpu.json", "cpu.json"))
    assert gpu == pytest.approx(cpu, abs=2)
    assert cpu > 20


@pytest.mark.parametrize(("tensorrt", "binding"), [("10.3", "cuda-bindings"), ("11.4", "pycuda")])
def test_on_a_jetson_an_onnx_file_is_built_once(detrt, machine, tiny_onnx, clip, tmp_path, tensorrt, binding):
    env = machine(tensorrt, DETRT_CUDA=binding, HOST_CUDA_CAPABILITY="87", HOST_CUDA_INTEGRATED="1")
    arguments = "run", tiny_onnx, clip, "--conf", "0.1", "-o", "gpu.jsonl"
    assert "Building at FP16 for sm_87" in detrt(*arguments, env=env).stderr
    again = detrt(*arguments, env=env).stderr
    assert "Building" not in again
    assert re.search(rf"TensorRT {tensorrt}\.0[.\d]* \(FP16\) on Emulated GPU", again)
    assert_agrees_with_the_cpu(detrt, tiny_onnx, clip, tmp_path)


@pytest.mark.parametrize("fault", ["plugins crash", "plugins crash when run"])
def test_a_plugin_failure_falls_back_and_a_capture_failure_too(
    detrt, machine, tiny_onnx, scenes, clip, tmp_path, fault
):
    built = detrt("build", tiny_onnx, "-o", "a.engine", "--check", scenes, env=machine(DOUBLE_FAULT=fault))
    assert "The build at FP16 failed" in built.stderr
    assert "SIGABRT" in built.stderr
    assert json.loads((tmp_path / "a.engine.json").read_text())["plugins"] == {}
    ran = detrt("run", "a.engine", clip, "--conf", "0.1", "-o", "gpu.jsonl", env=machine(DOUBLE_FAULT="synchronises"))
    assert "plain launches" in ran.stderr
    assert_agrees_with_the_cpu(detrt, tiny_onnx, clip, tmp_path)


@pytest.mark.parametrize(
    ("tensorrt", "settings", "cure"),
    [
        (
            "raise ImportError('libnvinfer.so.10: cannot open')",
            {},
            f"libnvinfer.so.10: cannot open). Run: {install_command('gpu')}",
        ),
        ("__version__ = '8.5.2'\nclass ILogger: pass", {}, "TensorRT 8.5.2 is not supported"),
        ("11.4", {"HOST_CUDA_INIT_ERROR": "803"}, "driver does not work"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_reported_with_the_cure(
    detrt, machine, tiny_onnx, scenes, tensorrt, settings, cure
):
    env, arguments = machine(tensorrt, **settings), ("run", tiny_onnx, scenes / "0.png")
    done = detrt(*arguments, env=env)
    assert all(text in done.stderr for text in ("has an NVIDIA GPU", cure, "with ONNX Runtime"))
    assert cure in detrt(*arguments, "--backend", "tensorrt", env=env, fails=True).stderr
