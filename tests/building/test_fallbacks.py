"""Builds on a TensorRT that fails until the build is safe enough, and the advice to build again."""

import json
import re
import shlex
import shutil

import pytest


def scenes_of(squares):
    return squares.with_name("scenes")


def sidecar(folder, name="a.engine"):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("tensorrt", "needs", "kept", "builds"),
    [
        ("10.3", "PREFER", "FP16, PREFER constraints", 2),
        ("11.4", "no fusion", "FP16, no horizontal fusion", 2),
        ("11.4", "no plugins", "FP16, no horizontal fusion, no plugins", 3),
        ("10.3", "FP32", "FP32 in place of FP16", 5),
    ],
)
def test_a_build_goes_on_until_one_passes(detrt, machine, squares, tmp_path, tensorrt, needs, kept, builds):
    env, scene = machine(tensorrt, DOUBLE_NEEDS=needs), scenes_of(squares) / "0.png"
    built = detrt("build", squares, "-o", "a.engine", "--check", scene, env=env)
    assert built.stdout == f"Wrote a.engine ({kept}) and a.engine.json: checked.\n"
    assert built.stderr.count("Building at") == builds
    assert re.search(rf"The engine that was kept is {kept}\. The cost: .+ A frame took [\d.]+ ms", built.stderr)
    assert bool(sidecar(tmp_path)["plugins"]) == (needs != "no plugins")
    assert f"({kept})" in detrt("run", "a.engine", scene, env=env).stderr


def test_detr_keeps_its_backbone_in_fp16_if_only_the_transformer_fails(detrt, machine, detr_onnx, tmp_path):
    env = machine(DOUBLE_NEEDS="FP32 transformer", DOUBLE_LOG="log.json")
    built = detrt("build", detr_onnx, "-o", "a.engine", "--precision", "fp16", env=env)
    assert "(FP16, no horizontal fusion, an FP32 transformer) and a.engine.json: checked" in built.stdout
    assert json.loads((tmp_path / "log.json").read_text())["half_weights"]


def test_int8_falls_back_to_fp16_unless_it_was_named(detrt, machine, squares, tmp_path):
    env = machine(DOUBLE_NEEDS="no INT8")
    arguments = "build", squares, "-o", "a.engine", "--calib", scenes_of(squares), "--no-plugins"
    refused = detrt(*arguments, "--precision", "int8", env=env, fails=True)
    assert "None of 2 builds passed" in refused.stderr
    assert "Leave out --precision int8" in refused.stderr
    assert not list(tmp_path.iterdir())
    assert "(FP16 in place of INT8)" in detrt(*arguments, env=env).stdout
    assert sidecar(tmp_path)["manifest"]["quantization"] is None  # it was built from the original's weights


def test_run_caches_the_engine_that_passed_and_never_serves_it_as_another_precision(detrt, machine, squares):
    env, arguments = machine(DOUBLE_NEEDS="FP32"), ("run", squares, scenes_of(squares) / "0.png")
    assert "The engine that was kept is FP32 in place of FP16" in detrt(*arguments, env=env).stderr
    again = detrt(*arguments, env=env).stderr
    assert ("Building" in again, "(FP32 in place of FP16)" in again) == (False, True)
    assert "No FP16 engine for" in detrt(*arguments, "--precision", "fp16", env=env, fails=True).stderr
    assert "(FP32) on Emulated GPU" in detrt(*arguments, "--precision", "fp32", env=env).stderr


def test_the_advice_to_rebuild_gives_the_same_kind_of_engine(detrt, machine, squares, tmp_path):
    for folder in "my models", "engines":
        (tmp_path / folder).mkdir()
    shutil.copy(squares, tmp_path / "my models/a.onnx")
    shutil.copytree(scenes_of(squares), tmp_path / "20240131")
    options = "--calib", "./20240131", "--int8-share", "1", "--no-plugins", "-o", "engines/b.engine"
    detrt("build", "my models/a.onnx", *options, env=machine())
    before = sidecar(tmp_path, "engines/b.engine")

    other_gpu, run = machine(HOST_CUDA_CAPABILITY="89"), ("run", "engines/b.engine", "20240131/0.png")
    advice = detrt(*run, env=other_gpu, fails=True).stderr.partition("Rebuild it: detrt ")[2]
    detrt(*shlex.split(advice), env=other_gpu)
    after = sidecar(tmp_path, "engines/b.engine")
    assert (after["precision"], after["plugins"], after["capability"]) == ("int8", {}, 89)
    assert (after["manifest"], after["request"]) == (before["manifest"], before["request"])
    assert "(INT8)" in detrt(*run, env=other_gpu).stderr


def test_a_card_below_sm_75_is_refused_by_name(detrt, machine, squares):
    env = machine(HOST_CUDA_CAPABILITY="61")
    assert "Emulated GPU (sm_61) is too old" in detrt("build", squares, "-o", "a.engine", env=env, fails=True).stderr


def test_tensorrt_rtx_compiles_its_kernels_once_and_doubts_int8(detrt, machine, squares, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    env = machine("rtx", DOUBLE_COMPILED="compiled.txt")
    built = detrt("build", squares, "-o", "a.engine", "--calib", scenes_of(squares), "--target", "sm86", env=env)
    assert "INT8 is unlikely to be faster than FP16 on TensorRT-RTX" in built.stderr
    for _ in range(2):
        detrt("run", "a.engine", scenes_of(squares) / "0.png", env=env)
    assert (tmp_path / "compiled.txt").read_text() == "compiled\n"
