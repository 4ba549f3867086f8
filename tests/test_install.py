"""What an installed detrt holds and says. `.ci/jetpack` runs these on a wheel, outside the checkout."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest

import detrt
from detrt.core import errors
from tests.support.cameras import dead_port

JETPACK = os.environ.get("REHEARSED_JETPACK")
rehearsal = pytest.mark.skipif(not JETPACK, reason="only .ci/jetpack rehearses a Jetson")


def command(*arguments, cwd, **env):
    script = Path(sysconfig.get_path("scripts"), "detrt")
    return subprocess.run([script, *map(str, arguments)], cwd=cwd, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (
            {"url": "file:///src/detrt", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "detrt[export] @ git+file://localhost/src/detrt@abc",
        ),
        ({"url": "https://example.org/detrt.whl"}, "detrt[export] @ https://example.org/detrt.whl"),
        ({"url": "file://HERE/my%20wheels/detrt.whl"}, "HERE/my wheels/detrt.whl[export]"),
        ({"url": "file://HERE/deleted.whl"}, f"detrt[export]=={detrt.__version__}"),
        (None, f"detrt[export]=={detrt.__version__}"),
    ],
)
def test_an_extra_is_installed_from_where_detrt_came(tmp_path, monkeypatch, origin, expected):
    for folder in "detrt-0.dist-info", "my wheels":
        (tmp_path / folder).mkdir()
    (tmp_path / "my wheels/detrt.whl").touch()
    if origin:
        (tmp_path / "detrt-0.dist-info/direct_url.json").write_text(json.dumps(origin).replace("HERE", str(tmp_path)))
    monkeypatch.setattr(errors, "__file__", str(tmp_path / "detrt/core/errors.py"))
    expected = [sys.executable, "-m", "pip", "install", expected.replace("HERE", str(tmp_path))]
    assert shlex.split(errors.install_command("export")) == expected


@pytest.mark.skipif(not find_spec("torch"), reason="a model by name needs the export extra")
@pytest.mark.parametrize("name", ["detr-resnet-50", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_a_named_model_with_no_network_says_what_to_do(squares, tmp_path, name):
    with dead_port() as port:
        nowhere = f"http://127.0.0.1:{port.getsockname()[1]}"
        env = {"HF_ENDPOINT": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
        done = command(
            "run",
            name,
            squares.with_name("scenes"),
            cwd=tmp_path,
            HF_HOME="hub",
            HF_HUB_CACHE="hub",
            TORCH_HOME="hub",
            **env,
        )
    assert (done.returncode, "on another machine" in done.stderr) == (1, True), done.stderr
    assert "Retry" not in done.stderr


@rehearsal
def test_jetpacks_packages_are_not_shadowed():
    ours = Path(sysconfig.get_path("purelib"))
    assert ours in Path(detrt.__file__).parents
    assert not [path for path in ours.iterdir() if path.name.startswith(("cv2", "opencv", "tensorrt", "torch"))]
    assert (cv2.__version__[:3], np.__version__[:2]) == ("4.8", "1.")
    # JetPack 6's numpy is older than any ONNX Runtime allows.
    assert (ours in Path(np.__file__).parents) == (JETPACK == "6")


@rehearsal
def test_the_base_install_does_all_but_export(squares, tmp_path):
    scenes = squares.with_name("scenes")
    for arguments in (
        ("run", squares, scenes / "0.png", "-o", "a.jpg", "-o", "a.mp4"),
        ("calibrate", squares, scenes, "--for", "cpu", "-o", "a.onnx"),
        ("eval", "a.onnx", "--against", squares, "--data", scenes),
        ("bench", "a.onnx", "--seconds", 0.1, "--plot", "a.png"),
    ):
        assert (done := command(*arguments, cwd=tmp_path)).returncode == 0, done.stderr
    for arguments in ("export", "detr-resnet-50", "-o", "b.onnx"), ("run", "detr-resnet-50", scenes):
        assert (
            f"Install it: {sys.executable} -m pip install 'detrt[export]==" in command(*arguments, cwd=tmp_path).stderr
        )
