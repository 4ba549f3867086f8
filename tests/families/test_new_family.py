"""A new family is its folder and one line: a copy of detrt gets the folder `toy`, and is then used as usual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import detrt
from detrt.families import FAMILIES
from tests.families.toy.model import Toy

USE = """
import json, sys
from pathlib import Path
import cv2, detrt
from detrt.api.models.origin import Origin

data = Path(sys.argv[1])
image = data.with_name("00.png")
history = detrt.finetune("toy.pth", data, "tuned.pth", epochs=2, lr=1e-3)
origin = Origin("tuned.pth", {"best_cells": 6, "size": (192, 128)}, Path.cwd(), [image], None)
with detrt.Detector(origin.path, backend="cpu", conf=0) as detect:
    labels = detect(cv2.imread(str(image))).labels
inspected = detrt.inspect(origin.path, image, box=(0, 0, 32, 32))
print(json.dumps({"history": history, "labels": list(labels), "ladders": origin.ladders()[0], **inspected}))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python on the copy, beside a checkpoint of the new family."""
    folder = tmp_path_factory.mktemp("toy")
    families = shutil.copytree(Path(detrt.__file__).parent, folder / "detrt") / "families"
    shutil.copytree(Path(__file__).with_name("toy"), families / "toy")
    listing = families / "__init__.py"
    listing.write_text(re.sub(r"(?m)^(_FOLDERS = \(.*)\)$", r'\1, "toy")', listing.read_text()))
    torch.manual_seed(0)
    torch.save(Toy(2, 8, (0, 0, 0), (1, 1, 1)).state_dict(), folder / "toy.pth")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(folder), "COLUMNS": "200"}
        result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    return run


def test_its_option_reaches_the_command_line_and_python_without_pytorch(python):
    assert "Toy: the cells to report." in python("-m", "detrt", "export", "--help")
    script = "import sys, detrt; print('best_cells: Toy' in detrt.export_onnx.__doc__, 'torch' in sys.modules)"
    assert python("-c", script).split() == ["True", "False"]


def test_it_is_fine_tuned_exported_run_and_inspected(python, labelled):
    result = json.loads(python("-c", USE, labelled))
    _, first, second = result["history"]
    assert second["loss"] < first["loss"]
    manifest = result["manifest"]
    assert (manifest["family"], manifest["checked"], manifest["levers"]) == ("toy", True, {"best_cells": 6})
    assert manifest["labels"] == ["Triangle", "Disc", "Square"]
    assert len(result["labels"]) == 6
    assert result["ladders"] == {"cells": [{"best_cells": 3}]}
    assert result["stages"] == [{"stage": "network", "multiply_adds": 24 * 8 * (3 * 32 * 32 + 3), "int8": 0}]
    assert result["pictures"].keys() == result["box"].keys() == {"detections"}


def test_nothing_outside_the_families_imports_one_or_compares_its_name():
    root = Path(detrt.__file__).parent
    names = "|".join(family.name for family in FAMILIES)
    asking = re.compile(rf"families(\.| import .*)({names})\b|\.family (==|!=|in|not in) ")
    outside = [path for path in root.rglob("*.py") if root / "families" not in path.parents]
    assert len(outside) > 100
    assert [path.name for path in outside if asking.search(path.read_text())] == []
