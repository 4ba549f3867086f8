"""Real RTSP and MJPEG servers, each in a process that a test can stall, kill and restart."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

SYSTEM_PYTHON = "/usr/bin/python3"
PASSWORD = "s3c@r/et#9"  # as people paste them: not escaped


@cache
def has_gstreamer():
    script = "import cv2, gi; gi.require_version('GstRtspServer', '1.0')"
    return Path(SYSTEM_PYTHON).exists() and not subprocess.run([SYSTEM_PYTHON, "-I", "-c", script]).returncode


def until(condition, seconds=60):
    """The first true value of `condition`. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def capture_processes(parent="self"):
    found = []
    for task in Path(f"/proc/{parent}/task").iterdir():
        with suppress(OSError):  # a thread or a child may end as we look
            children = (task / "children").read_text().split()
            found += [int(pid) for pid in children if b"capture.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return found


def dead_port():
    """A socket that holds a port on which nothing listens."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


class Camera:
    def __init__(self, kind, picture, fps=30, password=None):
        self.kind, self._picture, self._fps, self.port = kind, picture, fps, 0
        self._login = f"admin:{password}" if password else ""
        self.start()
        scheme = "rtsp" if kind == "rtsp" else "http"
        self.name = f"{scheme}://127.0.0.1:{self.port}/video"
        self.url = self.name.replace("//", f"//{self._login}@") if password else self.name

    def start(self, picture=None):
        python = SYSTEM_PYTHON if self.kind == "rtsp" else sys.executable
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, self._picture if picture is None else picture)
            arguments = Path(__file__).with_name("serve.py"), self.kind, self.port, file.name, self._fps, self._login
            self._process = subprocess.Popen([python, "-I", *map(str, arguments)], stdout=subprocess.PIPE)
            with self._process.stdout as printed:
                self.port = int(printed.readline())

    def stall(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
