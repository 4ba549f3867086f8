import logging
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

from detrt import DetrtError
from detrt.api.calibrate import calibrate
from detrt.calibration.recipe import Recipe
from detrt.graph.model import load_model, with_manifest
from tests.support import shapes


@pytest.fixture
def run(tiny_onnx, labelled, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detrt")
    return lambda source=labelled.parent, **options: calibrate(tiny_onnx, source, tmp_path / "out.onnx", **options)


def test_the_command_needs_no_torch_and_says_the_share(tiny_onnx, labelled, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from detrt.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        code,
        "calibrate",
        shutil.copy(tiny_onnx, tmp_path),
        labelled.parent,
        "--for",
        "cpu",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    placed = load_model(tmp_path / "tiny.int8.onnx")[1].quantization
    assert (placed.target, 0.8 <= placed.share < 1) == ("cpu", True)
    assert f"{placed.share:.1%} of the multiply-adds are in INT8. Kept in float" in done.stdout


def test_ranges_are_cached_by_model_and_frames(run, tiny_onnx, tiny_int8, labelled, tmp_path, caplog):
    copy = shutil.copytree(labelled.parent, tmp_path / "copy")
    run(copy, target="cpu", method="mse", int8_share=1)
    assert "Collecting ranges" not in caplog.text
    cv2.imwrite(str(copy / "00.png"), shapes.scene(1)[0])
    run(copy, int8_share=1)
    model, manifest = load_model(tiny_onnx)
    onnx.save(with_manifest(model, replace(manifest, resize=manifest.resize.with_short_side(120))), tmp_path / "b.onnx")
    calibrate(tmp_path / "b.onnx", labelled.parent, tmp_path / "other.onnx", int8_share=1)
    assert caplog.text.count("Collecting ranges") == 2


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("factor", [0.35, 24])
def test_corrupted_scales_are_refused(run, labelled, tmp_path, monkeypatch, factor, labels):
    def corrupted(path, load=Recipe.load):
        recipe = load(path)
        for ranges in recipe.ranges.values():
            ranges.update({name: (factor * low, factor * high) for name, (low, high) in ranges.items()})
        return recipe

    monkeypatch.setattr(Recipe, "load", corrupted)
    (tmp_path / "out.onnx").write_text("old")
    with pytest.raises(DetrtError, match=r"nothing was written: .*int8_share.0\.75"):
        run(int8_share=1, data=labelled if labels else None)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_with_labels_it_is_judged_by_ap_on_the_images_that_it_has_not_seen(run, labelled):
    calibrated = run(data=labelled, max_drop=3)
    assert (calibrated.judgement.by, calibrated.judgement.verdict) == ("ap", "passed")
    assert re.search(r"AP \(95% interval .*\) on 32 held-out frames", str(calibrated))


def test_after_a_refusal_a_higher_budget_repeats_no_work(tiny_onnx, labelled, tmp_path):
    """In two processes, which order their sets differently."""

    def command(max_drop):
        arguments = [tiny_onnx, labelled.parent, "--frames", "50", "--max-drop", max_drop, "-o", tmp_path / "a.onnx"]
        return subprocess.run([sys.executable, "-m", "detrt", "calibrate", *arguments], capture_output=True, text=True)

    steps = "Running the original", "Collecting ranges", "Measuring the sensitivity", "Running the changed"
    refused = command("0.0001")
    assert "loses too much" in refused.stderr
    assert [step for step in steps if step not in refused.stderr] == []
    accepted = command("1")
    assert accepted.returncode == 0, accepted.stderr
    assert [step for step in steps if step in accepted.stderr] == []


def test_too_few_detections_cannot_pass(run, tmp_path):
    for seed in range(20):
        cv2.imwrite(str(tmp_path / f"{seed}.png"), shapes.scene(seed, count=1)[0])
    with pytest.raises(DetrtError, match="at least 50 are needed"):
        run(tmp_path, max_drop=100)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "holds no images"),
        (np.full((90, 120, 3), 7, np.uint8), r"0 usable frame\(s\) \(left out: 12 blank\)"),
        (shapes.scene(0)[0], r"1 usable frame\(s\) \(left out: 11 duplicate\)"),
    ],
)
def test_a_useless_set_is_refused(run, tmp_path, image, message):
    for number in range(0 if image is None else 12):
        cv2.imwrite(str(tmp_path / f"{number}.png"), image + np.uint8(number % 2))
    with pytest.raises(DetrtError, match=message):
        run(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "npu"}, "Choose tensorrt or cpu"),
        ({"method": "minmax"}, "percentile, mse or entropy"),
        ({"int8_share": 80}, "up to 1"),
        ({"max_drop": float("nan")}, "above 0"),
        ({"frames": 3}, "Choose 10 to 4096"),
        ({"source": "0"}, "duration.60"),
    ],
)
def test_bad_options(run, options, message):
    with pytest.raises(DetrtError, match=message):
        run(**options)
