"""The README's commands run, and those of the other pages are at least understood."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
import typer

from detrt import Detector
from detrt.cli.main import app
from detrt.families.names import HUB_ALIASES, TORCHVISION
from detrt.graph.model import load_model
from tests.doubles.machine import ROOT
from tests.support import shapes

NAMES = (*HUB_ALIASES, *TORCHVISION)
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"(?m)^ExecStart=(.*)", page.read_text())
    split = (shlex.split(part, comments=True) for line in lines for part in line.split(" && "))
    return [[Path(words[0]).name, *words[1:]] for words in split if words]


def test_the_readmes_commands_run_in_order(detrt, machine, tiny_model, tiny_onnx, labelled, clip, tmp_path):
    """The tiny model stands in for each model, and a clip for each camera and video. Engines get the emulated GPU."""
    gpu, ran = machine(), 0
    torch.save(tiny_model.state_dict(), tmp_path / "weights.pth")
    (tmp_path / "labels.txt").write_text("\n".join(shapes.LABELS))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    files = {".pth": "weights.pth", ".json": labelled, ".onnx": tiny_onnx, ".jpg": labelled.with_name("00.png")}
    quickly = {"bench": ["--seconds", "0.1"], "tune": ["--time-limit", "0.001"]}
    quickly["distill"] = ["--data", shapes.video(tmp_path / "shapes.mp4"), "--steps", "60", "--max-drop", "100"]

    def stand_in(word):
        if word in NAMES:
            return tiny_onnx
        if (tmp_path / word).exists():
            return word
        if word == "0" or "://" in word or word.endswith(".mp4"):
            return clip
        return labelled.parent if word.endswith("/") else files.get(Path(word).suffix, word)

    for program, *words in commands(README):
        if program == "detrt":
            verb, pairs = words[0], [pair for pair in itertools.pairwise(words) if pair[1] != "--show"]
            arguments = [word if flag in ("-o", "--json", "--plot") else stand_in(word) for flag, word in pairs]
            if verb == "export" or "--weights" in words:
                arguments[:1] = "tests.support.shapes:untrained", "--weights", "weights.pth", "--labels", "labels.txt"
            elif verb == "tune":
                arguments[0] = tiny_onnx
            on_gpu = verb == "build" or "--selftest" in words or any(word.endswith(".engine") for word in words)
            detrt(verb, *arguments, *quickly.get(verb, ()), env=gpu if on_gpu else {"PYTHONPATH": str(ROOT)})
            assert all((tmp_path / name).exists() for flag, name in pairs if flag == "-o")
            ran += 1
        elif program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        else:  # these set up an installation, which .ci/jetpack tests
            assert program in ("pip", "python3", "source", "git", "cd")
    for script in blocks(README, "python"):
        script = re.sub("|".join(f'"{name}"' for name in NAMES), repr(str(tiny_onnx)), script)
        subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True
        )
    assert ran >= 2


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_a_pages_flags_extras_and_links_exist(page):
    verbs, text = typer.main.get_command(app).commands, page.read_text()
    for program, *words in commands(page):
        if program == "detrt":
            known = {name for option in verbs[words[0]].params for name in (*option.opts, *option.secondary_opts)}
            assert known >= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words))), words
    for extras in re.findall(r"pip[^\n`]* install [^\n`]*?\[([\w,-]+)\]", text):
        for extra in extras.split(","):
            assert re.search(rf"(?m)^{extra} = \[", (ROOT / "pyproject.toml").read_text()), extra
    for target, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], anchor


def test_the_systemd_unit_is_valid(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    (unit,) = blocks(ROOT / "docs/jetson.md", "ini")
    (tmp_path / "detrt.service").write_text(unit.replace("/srv/detrt/.venv/bin/detrt", "/bin/true"))
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "detrt.service"], capture_output=True, text=True)
    assert "detrt.service" not in done.stderr


def test_the_plan_contracts_client_gives_what_detrt_gives(tiny_onnx, scenes):
    """With ONNX Runtime in the place of the server."""
    (script,) = blocks(ROOT / "docs/plans.md", "python")
    session, manifest = onnxruntime.InferenceSession(tiny_onnx), load_model(tiny_onnx)[1].to_dict()
    exec(script, client := {})
    frame = cv2.imread(str(scenes / "0.png"))
    boxes, scores, classes = client["detect"](frame, manifest, lambda inputs: session.run(None, inputs))
    expected = Detector(tiny_onnx, backend="cpu")(frame)
    assert classes[scores >= 0.5].tolist() == expected.class_id.tolist() != []
    np.testing.assert_allclose(boxes[scores >= 0.5], expected.xyxy, atol=0.01)
