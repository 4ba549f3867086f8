"""The public API as `dir`, `help` and a type checker see it, and how its errors are worded."""

import inspect
import pydoc
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import detrt
from detrt.api.arguments import BuildArguments, DetectorScope, ExportArguments, InspectArguments
from detrt.core.wording import in_keywords

VERBS = ["bench", "build_engine", "calibrate", "distill", "evaluate", "export_onnx", "finetune", "inspect", "tune"]


def test_dir_and_help_show_the_api():
    assert {*VERBS, "Detector", "Detections"} <= set(dir(detrt))
    text = pydoc.render_doc(detrt, renderer=pydoc.plaintext)
    assert all(f"\n    {name}(" in text for name in VERBS)
    assert "max_drop: Refuse a result that clearly loses more than this. Default: 1." in text
    assert Path(detrt.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize("name", [*VERBS, "Detector"])
def test_each_keyword_is_spelt_out_and_typed_and_a_typo_is_named(name):
    function = getattr(detrt, name)
    parameters = inspect.signature(function).parameters.values()
    assert all(each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters)
    assert all(each.annotation is not each.empty for each in parameters)
    assert "Example:" in function.__doc__
    required = ["a" for each in parameters if each.default is each.empty]
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_drp'"):
        function(*required, max_drp=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'modle'"):
        function(modle="a")


def test_the_results_types_are_public_and_everything_has_an_example():
    assert {"Manifest", "Sidecar", "Calibrated"} <= set(dir(detrt))
    assert all(f"\n    {name} " in "\n" + inspect.cleandoc(detrt.__doc__) for name in VERBS)
    names = ["Frame", "Manifest", "Sidecar", "Calibrated", *(name for name in dir(detrt) if name.endswith("Result"))]
    assert [name for name in names if "Example:" not in getattr(detrt, name).__doc__] == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: detrt.export_onnx("a.pth", "a.onnx", size=640), "size is 640, not a pair (width, height)."),
        (lambda: detrt.export_onnx("a.pth", "a.onnx", size=(640,)), "size is (640,), not a pair"),
        (lambda: detrt.export_onnx("a.pth", "a.onnx", dilation="False"), "dilation is 'False', not True or False."),
        (lambda: detrt.export_onnx("a.pth", None), "path is None, not a path."),
        (lambda: detrt.calibrate("a.onnx", "photos", frames=20.5), "frames is 20.5, not a whole number."),
        (lambda: detrt.bench("a.onnx", streams=1.5), "streams is 1.5, not a whole number."),
        (lambda: detrt.bench("a.onnx", precision=3), "precision is 3, not a list of names."),
        (lambda: detrt.inspect("a.onnx", "a.jpg", point=5), "point is 5, not a list of numbers."),
        (lambda: detrt.Detector("a.onnx", conf="0.5"), "conf is '0.5', not a number."),
        (lambda: detrt.Detector("a.onnx", like=(1, 2, 3)), "like is (1, 2, 3), not a pair"),
        (lambda: detrt.Detector("a.onnx", like=(0, 0)), "like is 0,0. Give sides of 1 or more."),
        (lambda: detrt.Detector("a.onnx", classes=1.5), "classes is 1.5, not text or a whole number"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(call, message):
    with pytest.raises(detrt.DetrtError, match=f"^{re.escape(message)}"):
        call()


def test_numpys_values_and_whole_floats_are_taken_as_plain_ones():
    arguments = ExportArguments("a.pth", "a.onnx", size=(640.0, np.int64(480)), mean=np.full(3, 0.5))
    assert repr((arguments.size, arguments.mean)) == "((640, 480), [0.5, 0.5, 0.5])"


def test_a_detectors_arguments_are_converted_and_its_conf_stays_checked(tiny_onnx):
    with detrt.Detector(tiny_onnx, conf=None, classes=np.int64(1), backend="cpu") as detect:
        with pytest.raises(detrt.DetrtError, match=r"^conf is 5\. Keep it between 0 and 1"):
            detect.conf = 5
        assert detect.conf == 0.5
    assert DetectorScope(like="640x480").like == (640, 480)


@pytest.mark.parametrize("setup", ["pass", "logging.basicConfig(format='%(message)s')"])
def test_a_warning_names_the_keyword_and_is_printed_once(setup):
    warn = "logging.getLogger('detrt.export').warning('Add %s.', '--channel-order bgr')"
    script = f"import logging, detrt.api.arguments, detrt.api.verb; {setup}; {warn}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == 'Add channel_order="bgr".\n'


@pytest.mark.skipif(not find_spec("mypy"), reason="mypy is not installed")
def test_a_type_checker_sees_the_keywords_and_the_results(tmp_path):
    (tmp_path / "use.py").write_text(
        "import detrt\n"
        "detrt.export_onnx('a.pth', path='a.onnx', short_side=600, decoder_layers=3).canvas\n"
        "detrt.export_onnx('a.pth', 'a.onnx', short_sid=600)\n"
        "detrt.calibrate('a.onnx', 'photos', frames='many')\n"
        "detrt.evaluate('a.onnx', 'a.json')['ap55']\n"
        "detrt.Detektor\n"
    )
    root = Path(detrt.__file__).parents[1]
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    lines = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.splitlines()
    assert sorted({int(line.split(":")[1]) for line in lines if ": error:" in line}) == [3, 4, 5, 6]


def test_an_error_names_the_keyword_in_python_and_the_flag_on_the_command_line(tmp_path):
    with pytest.raises(detrt.DetrtError, match=r"^max_drop is -1\. Give a number above 0"):
        detrt.calibrate("a.onnx", "photos", max_drop=-1)
    command = [sys.executable, "-m", "detrt", "calibrate", "a.onnx", "photos", "--max-drop", "-1"]
    assert (
        "error: --max-drop is -1. Give a number above 0"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("group", "flags", "keywords"),
    [
        (BuildArguments, "Add --calib SOURCE, or use --precision fp32.", 'Add calib=SOURCE, or use precision="fp32".'),
        (BuildArguments, "Build it without --no-plugins or --target.", "Build it without plugins=False or target."),
        (ExportArguments, "--for is gpu. Add --allow-pickle.", "target is gpu. Add allow_pickle=True."),
        (ExportArguments, "--prune 0.2 --low-rank 0.1 loses", "prune=0.2 low_rank=0.1 loses"),
        (ExportArguments, "--data's images", "data's images"),
        (InspectArguments, "Give -o another folder.", "Give output another folder."),
        (BuildArguments, "Rebuild it: detrt build a.onnx --no-plugins -o a.engine", None),
        (BuildArguments, "Use a venv made with --system-site-packages, or pass --gpus all.", None),
    ],
)
def test_flags_become_keywords_except_in_whole_commands(group, flags, keywords):
    assert in_keywords(flags, group) == (keywords or flags)


def test_help_loads_nothing_slow():
    script = "import sys, detrt.cli.main; print(*sorted({'numpy', 'cv2', 'onnx', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
