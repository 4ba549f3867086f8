import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
import pytest

from detrt import Detector, DetrtError
from detrt.core.files import SAMPLE_PHOTO
from detrt.core.matching import pairwise_iou
from tests.doubles.timed_backend import TimedBackend
from tests.support import shapes


@pytest.fixture
def detect(tiny_onnx):
    with Detector(tiny_onnx, backend="cpu") as detector:
        yield detector


def test_boxes_are_in_the_frames_own_pixels(detect):
    frame, boxes, classes = shapes.scene(7, (900, 600), count=1)
    found = detect(frame)
    assert found.labels[0] == shapes.LABELS[classes[0]]
    assert pairwise_iou(found.xyxy[:1], boxes) > 0.6
    assert (found.xyxy.dtype, found.confidence.dtype, found.class_id.dtype) == (np.float32, np.float32, np.int32)
    assert found.confidence.min() >= 0.5


def test_strided_and_read_only_frames_and_batches_agree(detect):
    frame = shapes.scene(8, (480, 320))[0]
    view = np.dstack([frame, frame])[:, ::-1][:, ::-1, 3:]
    view.flags.writeable = False
    assert detect(frame).to_records()
    assert [found.to_records() for found in detect.batch([view, frame])] == [detect(frame).to_records()] * 2


def test_classes_by_name_or_id(tiny_onnx):
    frame = shapes.awkward_frames()["crowded"]
    assert set(Detector(tiny_onnx, classes=["Disc ", 1], backend="cpu")(frame).labels) == {"disc", "square"}
    with pytest.raises(DetrtError, match=r"no class 'dsic'\. Did you mean 'disc'"):
        Detector(tiny_onnx, classes=["dsic"], backend="cpu")


def test_limits_are_reported_once(tiny_onnx, caplog):
    detect = Detector(tiny_onnx, conf=0.01, backend="cpu")
    for _ in range(2):
        detect(shapes.scene(9, (320, 240), count=60)[0])
        detect(shapes.awkward_frames()["portrait"])
    for phrase in "drop everything up to 0.05", "more objects may exist", "shrinks 120x170 frames to 71% of":
        assert caplog.text.count(phrase) == 1


@pytest.mark.parametrize(
    "frame",
    [
        None,
        np.zeros((9, 9), np.uint8),
        np.zeros((9, 9, 3)),
        np.zeros((9, 9, 4), np.uint8),
        np.zeros((0, 9, 3), np.uint8),
    ],
)
def test_what_is_not_a_frame_is_refused(detect, frame):
    with pytest.raises(DetrtError, match="A frame must be"):
        detect(frame)


def test_extreme_sizes(detect):
    assert [len(detect(np.full((*size, 3), 110, np.uint8))) for size in ((1, 1), (1, 5000), (5000, 1))] == [0] * 3
    with pytest.raises(DetrtError, match="over the limit"):
        detect(np.broadcast_to(np.uint8(0), (20000, 20000, 3)))


def test_closes_twice_and_then_says_so(detect):
    detect.close()
    detect.close()
    with pytest.raises(DetrtError, match="closed"):
        detect(shapes.scene(0)[0])


def test_a_named_model_adds_a_canvas_for_the_other_orientation(monkeypatch, tiny_onnx, tiny_model, scenes, tmp_path):
    from detrt import export_onnx
    from detrt.api.models import backends

    portrait = tmp_path / "portrait.onnx"
    rule = export_onnx(tiny_model, portrait, size=(128, 192), check=scenes).resize
    files, asked = {(192, 128): tiny_onnx, (128, 192): portrait}, []
    monkeypatch.setattr(backends, "named_model", lambda name: (rule, lambda size: asked.append(size) or files[size]))
    frame = shapes.scene(10, (200, 150))[0]
    frames = [frame, cv2.transpose(frame), frame[:, :160], cv2.transpose(frame)[:180]]
    assert all(Detector("detr-resnet-50", backend="cpu").batch(frames))
    assert asked == list(files)


def test_a_pickle_is_a_reference_that_loads_on_first_use(squares, tmp_path, monkeypatch):
    shutil.copy(squares, tmp_path / "a.onnx")
    monkeypatch.chdir(tmp_path)
    frame = cv2.imread(str(squares.with_name("scenes") / "0.png"))
    with Detector("a.onnx", classes=iter(["red", 0]), backend="cpu") as detect:
        detect.conf = 0.9
        expected = detect(frame).to_records()
    assert 0 < len(expected) < 24
    data = pickle.dumps(detect)
    assert len(data) < 1000

    monkeypatch.chdir("/")
    (tmp_path / "a.onnx").rename(tmp_path / "away.onnx")
    copy, lazy = pickle.loads(data), Detector(tmp_path / "a.onnx", lazy=True)
    with pytest.raises(DetrtError, match=r"a\.onnx does not exist"):
        copy(frame)
    (tmp_path / "away.onnx").rename(tmp_path / "a.onnx")
    assert copy(frame).to_records() == expected
    assert lazy.labels == copy.labels == detect.labels
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(copy, frame).result().to_records() == expected


@pytest.mark.parametrize("size", [1, 4])
def test_a_generator_is_read_as_it_is_needed_and_may_reuse_its_buffer(monkeypatch, size):
    def frames():
        buffer = np.zeros((9, 9, 3), np.uint8)
        for number in range(10):
            assert number - len(seen) < size
            buffer[:] = number
            yield buffer

    seen = []
    backend = TimedBackend(batch=size, watch=lambda batch: seen.extend(int(frame[0, 0, 0]) for frame in batch))
    monkeypatch.setattr("detrt.api.models.backends.open_backend", lambda *_: backend)
    assert len(Detector("none.onnx", backend="cpu").batch(frames())) == 10
    assert seen == list(range(10))


@pytest.mark.parametrize("moment", ["submitting", "waiting"])
@pytest.mark.parametrize("method", ["__call__", "submit", "batch", "stream"])
def test_every_method_names_keywords_in_its_errors(monkeypatch, method, moment):
    def fail(*_):
        raise DetrtError("Leave out --precision.")

    backend = TimedBackend()
    backend.submit = fail if moment == "submitting" else lambda frames: fail
    monkeypatch.setattr("detrt.api.models.backends.open_backend", lambda *_: backend)
    detect = Detector("none.onnx", backend="cpu")
    frame = np.zeros((9, 9, 3), np.uint8)
    calls = {
        "__call__": lambda: detect(frame),
        "submit": lambda: detect.submit(frame)(),
        "batch": lambda: detect.batch([frame]),
        "stream": lambda: list(detect.stream(SAMPLE_PHOTO)),
    }
    with pytest.raises(DetrtError, match=r"^Leave out precision\.$"):
        calls[method]()
