import os
import subprocess

import pytest

from tests.support.commands import COMMAND, write_video


@pytest.fixture
def detrt(tmp_path):
    """Runs the real command in an empty folder. With `fails`, it must end in a message and no traceback."""

    def run(*arguments, env=(), fails=False):
        env = os.environ | {"DISPLAY": "", "WAYLAND_DISPLAY": "", "CUDA_VISIBLE_DEVICES": ""} | dict(env)
        done = subprocess.run([*COMMAND, *map(str, arguments)], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == int(fails), done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", 8)
