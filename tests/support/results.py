"""Frames and results for outputs to write, and requests to the web page."""

import urllib.error
import urllib.request
from datetime import datetime, timedelta, timezone

import numpy as np

from detrt.api.arguments import RunArguments
from detrt.api.run import run
from detrt.runtime.pipeline import Result
from detrt.video.sources import Frame
from detrt.video.status import Status
from tests.doubles.timed_backend import scattered

PICTURE = np.full((120, 160, 3), (200, 100, 50), np.uint8)


NOON = datetime(2030, 1, 2, 12, tzinfo=timezone.utc)


def result(moment, image=PICTURE):
    frame = Frame(image, "0", round(10 * moment), moment, 10, NOON + timedelta(seconds=moment), 1000 + moment)
    found = scattered((160, 120), 0, np.random.default_rng(0))
    return Result(frame, found, found, Status("0", True), 10, 0.05)


def run_on_double(sources, outputs, **options):
    """`detrt run` in this process, once the `backend` fixture has replaced the model."""
    run(RunArguments("none.onnx", sources, outputs=outputs, backend="cpu", **options))


TOKEN = "0123456789+abcdef"


def get(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
