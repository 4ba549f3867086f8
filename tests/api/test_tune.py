import json
import logging
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from detrt import DetrtError, build_engine, evaluate, export_onnx, tune
from detrt.calibration.network import Network
from detrt.core.errors import EngineError
from detrt.core.options import as_flags
from detrt.evaluation.latency import PairedTiming, Stopwatch
from detrt.evaluation.verdict import Baseline
from detrt.graph.model import load_model, manifest_of
from detrt.tuning import levers, trials
from tests.doubles import bindings
from tests.support import shapes


@pytest.fixture(scope="module", autouse=True)
def short_ladders():
    """Every setting that is traced takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("detrt.families.faster_rcnn.levers._CANDIDATES_FOR_PROPOSALS", {40: 100})
        patch.setattr(levers, "_SIZE_SHARES", [0.75])
        patch.setattr(levers, "_SPLIT_SHARES", [0.03])
        patch.setattr(levers, "_PRUNED_SHARES", [0.05])
        yield


@pytest.fixture(scope="module")
def tuned(tiny_model, labelled, tmp_path_factory):
    """For a GPU, where no clock decides."""
    path = tmp_path_factory.mktemp("tuned") / "<b>.onnx"
    options = {"labels": shapes.LABELS, "target": "tensorrt", "max_drop": 3, "keep_front": path.with_name("front")}
    result = tune(tiny_model, labelled, path, **options)
    return SimpleNamespace(path=path, result=result, options=options)


def test_the_result_is_cheaper_and_within_the_budget(tuned, tiny_onnx, labelled):
    result, (graph, manifest) = tuned.result, load_model(tuned.path)
    assert manifest.levers == result["chosen"]
    assert (manifest.labels, manifest.checked) == (tuple(shapes.LABELS), True)
    assert Network(graph).macs < 0.9 * Network(load_model(tiny_onnx)[0]).macs
    assert evaluate(tuned.path, labelled, against=tiny_onnx)["difference"]["high"] >= -3
    assert (result["frames"], result["held_out"]["frames"], result["held_out"]["by"]) == (48, 32, "ap")
    assert set(result["levers"]) == {"proposals", "RPN levels", "pyramid", "INT8", "input size", "low rank", "channels"}
    assert "Not timed, as the device is not at hand" in result["summary"][2]


def test_export_accepts_what_tune_chose(tuned, tiny_model, labelled, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detrt")
    chosen = tuned.result["chosen"]
    assert chosen.keys() & set(levers.FITTED)
    same_data = {"calib": labelled.parent, "data": labelled, "max_drop": tuned.options["max_drop"]}
    size = load_model(tuned.path)[1].canvas
    manifest = export_onnx(tiny_model, tmp_path / "a.onnx", labels=shapes.LABELS, size=size, **chosen, **same_data)
    assert manifest.levers == chosen
    assert re.search(r"Accuracy: .* on 32 held-out frames\. That is \w+ the budget of 3", caplog.text)


def test_a_refused_export_repeats_no_work_under_a_higher_budget(tiny_model, labelled, scenes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detrt")
    path = tmp_path / "a.onnx"
    harmful = {"pyramid_channels": 8, "prune": 0.1, "calib": labelled.parent, "check": scenes, "frames": 72}
    steps = "Running the original", "Fitting --pyramid", "Measuring the sensitivity", "Running the changed"
    with pytest.raises(DetrtError, match="loses too much"):
        export_onnx(tiny_model, path, **harmful)
    assert not path.exists()
    assert [step for step in steps if step not in caplog.text] == []
    caplog.clear()
    assert export_onnx(tiny_model, path, max_drop=60, **harmful).levers == {"pyramid_channels": 8, "prune": 0.1}
    assert [step for step in steps if step in caplog.text] == []


def test_the_report_stands_alone_and_the_front_is_kept(tuned):
    page = tuned.path.with_suffix(".html").read_text()
    assert "data:image/svg+xml" in page
    assert "http" not in page
    assert re.search(f"{as_flags(tuned.result['chosen'])}[^<]* .chosen.", page)
    front = [trial["levers"] for trial in tuned.result["trials"] if trial["on_front"]]
    kept = sorted(tuned.path.with_name("front").iterdir(), key=lambda path: (len(path.name), path.name))
    assert [load_model(path)[1].levers for path in kept] == front


def test_it_builds_like_any_other(tuned, tmp_path):
    bindings.require(find_spec("tensorrt_rtx"), "TensorRT-RTX is not installed")
    build_engine(tuned.path, tmp_path / "a.engine", target="sm86")
    assert json.loads((tmp_path / "a.engine.json").read_text())["manifest"]["levers"] == tuned.result["chosen"]


def test_the_same_call_repeats_no_trial(tuned, tiny_model, labelled, caplog):
    caplog.set_level(logging.INFO, "detrt")
    assert tune(tiny_model, labelled, tuned.path, **tuned.options)["chosen"] == tuned.result["chosen"]
    assert not re.search("Trying (--|the original)|Running the", caplog.text)


def test_an_interrupted_search_leaves_nothing_and_resumes(tiny_onnx, labelled, tmp_path, monkeypatch, caplog):
    def interrupted(*arguments, real=trials.detect_together):
        if "Trying --pyramid-channels 8" in caplog.text:
            raise KeyboardInterrupt
        return real(*arguments)

    caplog.set_level(logging.INFO, "detrt")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials, "detect_together", interrupted)
        tune(tiny_onnx, labelled.parent, tmp_path / "a.onnx", frames=70)
    assert not list(tmp_path.iterdir())
    result = tune(tiny_onnx, labelled.parent, tmp_path / "a.onnx", frames=70)
    assert (caplog.text.count("Trying --int8-share 1."), result["held_out"]["by"]) == (1, "drift")
    assert "ONNX Runtime" in result["timed_on"]


def test_with_no_time_it_says_so_and_keeps_the_original_without_torch(tiny_onnx, labelled, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from detrt.cli.main import main; main()"
    arguments = ["tune", tiny_onnx, "--data", labelled, "--frames", "60", "--time-limit", "0.001", "-o", "a.onnx"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "The time limit cut the search short" in done.stdout
    assert (tmp_path / "a.onnx").read_bytes() == tiny_onnx.read_bytes()


def test_a_latency_out_of_reach_writes_only_the_report(tiny_onnx, labelled, tmp_path):
    with pytest.raises(DetrtError, match=r"Nothing held 0\.001 ms"):
        tune(tiny_onnx, labelled, tmp_path / "a.onnx", max_latency=0.001)
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]


def test_a_choice_that_fails_on_the_unseen_frames_is_not_written(tiny_onnx, labelled, tmp_path, monkeypatch):
    def with_one_detection_a_frame(baseline, found, max_drop, real=Baseline.judge):
        return real(baseline, [each[:1] for each in found], max_drop)

    monkeypatch.setattr(Baseline, "judge", with_one_detection_a_frame)
    with pytest.raises(DetrtError, match="beyond the budget"):
        tune(tiny_onnx, labelled, tmp_path / "a.onnx", time_limit=0.001)
    assert not (tmp_path / "a.onnx").exists()


def test_a_latency_that_does_not_hold_when_timed_again_is_not_written(tiny_onnx, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(Stopwatch, "time", lambda _, variant, rounds: PairedTiming(9.0 * rounds, 9.0 * rounds))
    with pytest.raises(DetrtError, match="Nothing held 10 ms"):
        tune(tiny_onnx, labelled, tmp_path / "a.onnx", max_latency=10, frames=50, time_limit=0.001)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 1, "max_latency": 5}, "not both"),
        ({"max_drop": float("nan")}, "above 0"),
        ({"target": "tpu"}, "target is tpu"),
        ({"target": "tensorrt", "max_latency": 5}, "needs the device"),
        ({"size": (64, 64)}, "takes no size"),
        ({"frames": 10}, "at least 50 are needed"),
    ],
)
def test_refusals(tiny_onnx, labelled, tmp_path, options, message):
    with pytest.raises(DetrtError, match=message):
        tune(tiny_onnx, labelled, tmp_path / "a.onnx", **options)


def test_it_overwrites_no_input_and_takes_no_calibrated_model(tiny_onnx, tiny_int8, labelled, tmp_path):
    with pytest.raises(DetrtError, match="also an input"):
        tune(copy := shutil.copy(tiny_onnx, tmp_path), labelled, copy)
    with pytest.raises(DetrtError, match="calibrated already"):
        tune(tiny_int8, labelled, tmp_path / "a.onnx")


def test_export_takes_the_same_levers_and_refuses_what_cannot_be(tiny_model, labelled, scenes, tmp_path):
    path, chosen = (
        tmp_path / "a.onnx",
        {"proposals": 40, "rpn_skip": 1, "prune": 0.02, "low_rank": 0.02, "int8_share": 1},
    )
    fitting = {"calib": labelled.parent, "check": scenes, "target": "cpu"}
    with pytest.raises(DetrtError, match="of this model can go"):
        export_onnx(tiny_model, path, prune=0.9, **fitting)
    with pytest.raises(DetrtError, match="Add calib"):
        export_onnx(tiny_model, path, prune=0.1)
    assert not path.exists()
    manifest = export_onnx(tiny_model, path, max_drop=10, **chosen, **fitting)
    assert (manifest.levers, manifest.checked, manifest.quantization.target) == (chosen, True, "cpu")
    assert load_model(path)[1] == manifest


def test_a_variant_that_cannot_run_is_left_out_and_the_rest_are_tried(
    tiny_onnx, labelled, tmp_path, monkeypatch, caplog
):
    def failing(models, batches, real=trials.detect_together):
        models = list(models)
        if any("pyramid_channels" in manifest_of(model).levers for model in models):
            raise EngineError("no tactic fits")
        return real(models, batches)

    caplog.set_level(logging.INFO, "detrt")
    monkeypatch.setattr(trials, "detect_together", failing)
    result = tune(tiny_onnx, labelled, tmp_path / "a.onnx", frames=64, target="tensorrt", max_drop=3)
    assert re.search("Left out: .*pyramid.channels.*no tactic fits", caplog.text)
    assert ({"INT8", "channels"} <= set(result["levers"]), "pyramid" in result["levers"]) == (True, False)
    assert (tmp_path / "a.onnx").exists()
