"""Every verb that takes a model, given one that is damaged or does not belong with its sidecar or its cache."""

import json
import logging
import shutil
import sys

import onnx
import pytest

from detrt.cli.main import main
from detrt.doctor.tiny_model import tiny_model
from detrt.graph.integrity import sealed
from tests.support.damage import STORED, constant, external, with_entry

VERBS = {
    "run": "run MODEL scenes -o out.jsonl",
    "eval": "eval MODEL --against MODEL --data scenes",
    "bench": "bench MODEL --seconds 0.01 --json out.json",
    "calibrate": "calibrate MODEL scenes -o out.onnx",
    "tune": "tune MODEL --data scenes -o out.onnx",
    "build": "build MODEL --target sm86 -o out.engine",
}


def edited(edit):
    edit(model := tiny_model())
    return model.SerializeToString()


def flipped():
    data = bytearray(sealed(tiny_model()))
    data[len(data) // 2] ^= 0x40
    return data


def short_weights(model):
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]


def turned_weights(model):
    model.graph.initializer[0].dims[:] = reversed(model.graph.initializer[0].dims)


MODELS = {
    "empty": lambda: b"",
    "a Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 170000000\n",
    "cut short": lambda: sealed(tiny_model())[:9000],
    "a flipped bit": flipped,
    "another model's manifest": lambda: with_entry(tiny_model(), canvas=[1344, 800]).SerializeToString(),
    "no manifest": lambda: edited(lambda model: model.ClearField("metadata_props")),
    "a path": lambda: edited(lambda model: model.graph.node.append(constant(value=external()))),
    "a missing node": lambda: edited(lambda model: model.graph.node.pop(3)),
    "a missing weight": lambda: edited(lambda model: model.graph.initializer.pop(0)),
    "short weights": lambda: edited(short_weights),
    "weights of another shape": lambda: edited(turned_weights),
    "no operator bodies": lambda: edited(lambda model: model.ClearField("functions")),
    "no shapes": lambda: edited(lambda model: model.graph.ClearField("value_info")),
}


@pytest.fixture
def refusal(squares, tmp_path, monkeypatch):
    """The message of a verb that must fail and write nothing. It runs in this process, since there are many."""
    shutil.copytree(squares.with_name("scenes"), tmp_path / "scenes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name in "handlers", "propagate", "level":
        monkeypatch.setattr(log := logging.getLogger("detrt"), name, getattr(log, name))

    def run(verb, model):
        before = set(tmp_path.iterdir())
        monkeypatch.setattr(sys, "argv", ["detrt", *VERBS[verb].replace("MODEL", model).split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert str(stopped.value.code).startswith("error: ")
        assert set(tmp_path.iterdir()) == before
        return stopped.value.code

    return run


@pytest.mark.parametrize("damage", MODELS)
def test_a_damaged_model_is_named(refusal, tmp_path, damage):
    (tmp_path / "a.onnx").write_bytes(MODELS[damage]())
    for verb in VERBS:
        assert "a.onnx" in refusal(verb, "a.onnx"), verb


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda engine, sidecar: sidecar.unlink(), "a.engine.json is missing"),
        (lambda engine, sidecar: sidecar.write_text(sidecar.read_text()[:500]), "a.engine.json is damaged"),
        (lambda engine, sidecar: sidecar.write_text("[" * 100_000), "a.engine.json is damaged"),
        (lambda engine, sidecar: sidecar.write_bytes(b"\xff\0"), "a.engine.json is damaged"),
        (lambda engine, sidecar: engine.write_bytes(b"another plan"), "belongs to another engine"),
    ],
)
def test_an_engine_and_its_sidecar_must_belong_together(refusal, tmp_path, damage, message):
    files = [shutil.copy(STORED / f"model.{end}", tmp_path / f"a.{end}") for end in ("engine", "engine.json")]
    damage(*files)
    for verb in "run", "eval", "bench":
        assert message in refusal(verb, "a.engine"), verb
    for verb in "calibrate", "build":
        assert "is not an ONNX file" in refusal(verb, "a.engine"), verb


def test_a_damaged_or_foreign_calibration_cache_is_made_again(squares, tmp_path, monkeypatch, caplog):
    from detrt.api.calibrate import calibrate

    other = tiny_model()
    other.graph.initializer[0].raw_data = (onnx.numpy_helper.to_array(other.graph.initializer[0]) * 1.1).tobytes()
    onnx.save(other, tmp_path / "other.onnx")

    def calibrated(model, cache):
        monkeypatch.setenv("DETRT_CACHE", str(tmp_path / cache))
        caplog.clear()
        return calibrate(model, squares.with_name("scenes"), tmp_path / "out.onnx", int8_share=0.5).model

    calibrated(tmp_path / "other.onnx", "theirs")
    expected = calibrated(squares, "ours")
    for name in "ranges", "sensitivity":
        (ours,), (theirs,) = (list(tmp_path.glob(f"{cache}/{name}-*")) for cache in ("ours", "theirs"))
        (file,) = ours.glob(f"{name}.*")
        file.write_bytes(file.read_bytes()[:-9])
        assert (calibrated(squares, "ours"), caplog.text.count("is damaged")) == (expected, 1)
        shutil.copytree(theirs, ours, dirs_exist_ok=True)
        assert (calibrated(squares, "ours"), caplog.text.count("is damaged")) == (expected, 1)


def test_on_the_gpu_a_changed_sidecar_is_refused_and_so_is_a_driver_too_old(detrt, machine, squares, tmp_path):
    env, scene = machine(), squares.with_name("scenes") / "0.png"
    detrt("build", squares, "-o", "a.engine", "--check", scene, env=env)
    failed = detrt("run", "a.engine", scene, env=env | {"DOUBLE_FAULT": "old driver"}, fails=True)
    assert "does not start (CUDA initialization failure" in failed.stderr
    sidecar = json.loads((tmp_path / "a.engine.json").read_text())
    sidecar["manifest"]["canvas"].reverse()
    (tmp_path / "a.engine.json").write_text(json.dumps(sidecar))
    assert (
        "does not match its sidecar in the tensor image" in detrt("run", "a.engine", scene, env=env, fails=True).stderr
    )
