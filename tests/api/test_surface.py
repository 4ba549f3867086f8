"""The public API as `dir`, `help` and a type checker see it, and how its errors are worded."""

import inspect
import pydoc
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import detrt
from detrt.api.arguments import BuildArguments, ExportArguments, InspectArguments
from detrt.core.wording import in_keywords

VERBS = ["bench", "build_engine", "calibrate", "evaluate", "export_onnx", "finetune", "inspect", "tune"]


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
