import cv2
import pytest

import detrt
from detrt.video.sources import Frame, Source
from tests.doubles.replay_backend import ReplayBackend, fingerprint
from tests.support.commands import write_video
from tests.support.street import LABELS, RATE


@pytest.fixture(autouse=True)
def one_thread():
    """OpenCV's threads spin while they wait, which is slow beside other tests."""
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(-1)


@pytest.fixture
def replay(monkeypatch):
    """A back end that every Detector then uses. Its detector is dearer than carrying, whatever this machine does."""
    backend = ReplayBackend({}, LABELS)
    monkeypatch.setattr("detrt.api.models.backends.open_backend", lambda *_: backend)
    monkeypatch.setattr("detrt.tracking.worker.DetectorWorker.seconds", 0.02)
    return backend


@pytest.fixture
def follow(replay, monkeypatch, tmp_path):
    """Streams `count` generated frames as a file. `images` and `found` give each by its index."""

    def run(street, count, images=None, found=None, conf=0.5, classes=None, copies=1, time=None, **options):
        def frames(source):
            for index in range(count):
                image = (images or street.image)(index)
                replay.known[fingerprint(image)] = (found or street.detections)(index)
                yield Frame(image, source.name, index, time(index) if time else index / RATE, RATE)

        paths = [write_video(tmp_path / f"{copy}.mp4", 2) for copy in range(copies)]
        monkeypatch.setattr(Source, "frames", frames)
        with detrt.Detector("none.onnx", conf, classes, backend="cpu") as detect:
            return list(detect.stream(paths, **options))

    return run
