import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from detrt import Detector, DetrtError
from detrt.api.models.canvases import Canvases, frame_sizes
from detrt.core.canvas import ResizeRule
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Frame, Source, find_sources

RULE = ResizeRule("detr")


def backend(canvas):
    return SimpleNamespace(manifest=SimpleNamespace(canvas=canvas), close=lambda: None)


def test_cameras_of_two_shapes_share_one_canvas_from_the_start(monkeypatch):
    sizes = {"camera0": (640, 480), "camera1": (1280, 720)}

    def frames(source, stop):
        width, height = sizes[source.slug]
        stop.wait(0.3 * (source.slug == "camera1"))
        yield Frame(np.zeros((height, width, 3), np.uint8), source.name, 0, 0.0)
        stop.wait()

    monkeypatch.setattr(Source, "frames", frames)
    canvases = Canvases(RULE, frame_sizes(find_sources(["0", "1"], SourceSettings()), wait=False), backend)
    assert [canvases.backend_for(size, live=True).manifest.canvas for size in sizes.values()] == [(1344, 800)] * 2
    assert len(canvases.backends) == 1


def test_a_camera_never_waits_for_a_new_canvas(caplog):
    built = threading.Event()

    def slow(canvas):
        assert canvas == (1088, 800) or built.wait(30)
        return backend(canvas)

    canvases = Canvases(RULE, [(640, 480)], slow)
    assert [canvases.backend_for((720, 1280), live=True).manifest.canvas for _ in range(3)] == [(1088, 800)] * 3
    assert caplog.text.count("720x1280 frames need another canvas") == 1
    built.set()
    while len(canvases.backends) < 2:
        time.sleep(0.01)
    assert canvases.backend_for((720, 1280), live=True).manifest.canvas == (800, 1344)
    assert canvases.backend_for((640, 480), live=True).manifest.canvas == (1088, 800)


@pytest.mark.parametrize(
    ("precision", "message"), [("fp16", "has no FP16"), ("int8", "detrt calibrate"), ("half", "Choose fp32")]
)
def test_a_precision_that_the_cpu_cannot_give_is_refused(squares, precision, message):
    with pytest.raises(DetrtError, match=message):
        Detector(squares, backend="cpu", precision=precision)
    Detector(squares, backend="cpu", precision="fp32").close()
