"""`evaluate` on a video in which two patches move, with a detector that finds them by their colours."""

import json
from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from detrt import DetrtError, evaluate
from detrt.cli.main import app
from detrt.core.detections import Detections
from detrt.datasets.mot import TrackLabels
from detrt.evaluation.hota import score_tracks
from detrt.outputs.overlay import class_colour
from tests.doubles.timed_backend import LABELS, TimedBackend
from tests.support.commands import lines
from tests.support.results import run_on_double

FRAMES = 25
SIDE = 40
FIGURES = ("ap", "ap50", "hota", "deta", "assa")


def person_at(index):
    return 10 + 3 * index, 20


def car_at(index):
    return 180 - 2 * index, 100


class ColourBackend(TimedBackend):
    """What is red is of class 0, at 0.9. What is blue is of class 2, at 0.7."""

    def __init__(self, labels, batch):
        super().__init__(batch=batch)
        self.manifest = replace(self.manifest, labels=labels)
        self.seen = []  # the left of the red patch in each frame

    def submit(self, frames):
        found = [self._find(frame) for frame in frames]
        self.seen += [int(each.xyxy[0, 0]) for each in found]
        return lambda: found

    def _find(self, frame):
        boxes = np.float32([cv2.boundingRect(np.uint8(frame[..., channel] > 200)) for channel in (2, 0)])
        boxes[:, 2:] += boxes[:, :2]
        found = Detections(boxes, np.float32([0.9, 0.7]), np.int32([0, 2]), self.manifest.labels)
        return found[found.class_id < len(self.manifest.labels)]


@pytest.fixture
def model(monkeypatch):
    def install(labels=LABELS, batch=1):
        backend = ColourBackend(labels, batch)
        monkeypatch.setattr("detrt.api.models.backends.open_backend", lambda *_: backend)
        return backend

    install()
    return install


@pytest.fixture(autouse=True)
def media(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    background = cv2.resize(random.integers(40, 150, (20, 30, 3), np.uint8), (240, 160))
    texture = cv2.resize(random.integers(0, 150, (8, 8, 3), np.uint8), (SIDE, SIDE))
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "0"})
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = 240, 160, "yuv444p"
        for index in range(FRAMES):
            image = background.copy()
            for (left, top), channel in (person_at(index), 2), (car_at(index), 0):
                image[top : top + SIDE, left : left + SIDE] = texture
                image[top : top + SIDE, left : left + SIDE, channel] = 250
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())
    for name, place in ("gt.txt", person_at), ("cars.txt", car_at):
        rows = [(index + 1, 1, *place(index), SIDE, SIDE) for index in range(FRAMES)]
        np.savetxt(name, rows, "%d", ",")


def scored(data=(), **options):
    return evaluate("none.onnx", data, backend="cpu", **options)


def tracks_of_run(**options):
    run_on_double(["clip.mp4"], ["out.jsonl"], **options)
    return [Detections.from_records(line["detections"], LABELS) for line in lines(Path("out.jsonl"))]


def test_people_are_scored_by_default_on_every_frame():
    result = scored("gt.txt", video="clip.mp4")
    assert min(result.pop(key) for key in FIGURES) > 85
    assert result == {
        "model": "none.onnx",
        "images": FRAMES,
        "video": "clip.mp4",
        "labels": "gt.txt",
        "tracked_classes": ["person"],
        "every": 1,
        "detected_share": 1,
    }


def test_the_class_and_the_confidence_can_be_chosen(model):
    assert scored("cars.txt", video="clip.mp4")["hota"] == 0
    assert scored("cars.txt", video="clip.mp4", classes=["2"])["hota"] > 85
    assert scored("cars.txt", video="clip.mp4", classes=["car"], conf=0.8)["hota"] == 0
    model(labels=("player",))
    assert scored("gt.txt", video="clip.mp4")["tracked_classes"] == ["player"]
    model(labels=("cat", "dog"))
    with pytest.raises(DetrtError, match=r"no class person.*cat, dog"):
        scored("gt.txt", video="clip.mp4")


@pytest.mark.parametrize("look_ahead", [True, False])
def test_the_figures_are_those_of_runs_tracks(look_ahead):
    options = {"every": 4, "look_ahead": look_ahead}
    expected = score_tracks(TrackLabels.load("gt.txt"), tracks_of_run(classes=["person"], **options))
    result = scored("gt.txt", video="clip.mp4", **options)
    assert {key: result[key] for key in FIGURES} == pytest.approx(expected, abs=0.3)  # a JSON line's boxes are rounded
    assert result["detected_share"] == np.mean([line["detected"] for line in lines(Path("out.jsonl"))]) < 0.4


@pytest.mark.parametrize("batch", [1, 3])
def test_without_labels_the_every_frame_run_is_the_reference_and_each_frame_is_detected_once(model, batch):
    backend = model(batch=batch)
    result = scored("clip.mp4", every=4)
    assert sorted(backend.seen) == [person_at(index)[0] for index in range(FRAMES)]
    expected = score_tracks(TrackLabels.of_tracks(tracks_of_run(track=True), Path()), tracks_of_run(every=4))
    assert {key: result[key] for key in FIGURES} == pytest.approx(expected, abs=0.3)
    assert (result["labels"], result["tracked_classes"]) == (None, None)
    assert result["detected_share"] < 0.4
    assert result["hota"] > 70


def test_the_command_prints_the_figures_and_replaces_its_own_json():
    command = ["eval", "none.onnx", "--backend", "cpu", "--video", "clip.mp4", "--json", "a.json"]
    done = CliRunner().invoke(app, [*command, "--data", "gt.txt"], catch_exceptions=False)
    result = json.loads(Path("a.json").read_text())
    assert "tracking person, against gt.txt" in done.stdout
    assert f"HOTA {result['hota']:.2f}" in " ".join(done.stdout.split())
    assert "Detected 25 of 25 frames (100.0%)." in done.stdout
    done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert "tracking all classes, against the every-frame run" in done.stdout
    assert json.loads(Path("a.json").read_text())["every"] == "auto"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((), {}, "nothing to score"),
        ("gt.txt", {}, "Name that video with video"),
        ("long.txt", {"video": "clip.mp4"}, "goes on to frame 26, but clip.mp4 has 25"),
        ("large.txt", {"video": "clip.mp4"}, "outside the 240x160 frames"),
        ("absent.txt", {"video": "clip.mp4"}, "absent.txt does not exist"),
        ("gt.txt", {"video": "absent.mp4"}, "absent.mp4 does not exist"),
        ("gt.txt", {"video": "."}, "is a folder.*ffmpeg"),
        ("gt.txt", {"video": "0"}, "is a live source"),
        ("clip.mp4", {"video": "gt.txt"}, "names the labels, and clip.mp4 is a video"),
        ("a.json", {"every": 2}, "COCO file, which has no tracks"),
        ("a.json", {"conf": 0.3}, "are for tracks"),
        (["clip.mp4", "clip.mp4"], {"every": 2}, "one video at a time"),
        ("clip.mp4", {"every": 2, "against": "b.onnx"}, "Leave out against"),
        ("clip.mp4", {"every": 2, "frames": 10}, "Leave out frames"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_frame_is_detected(model, data, options, message):
    backend = model()
    Path("long.txt").write_text("26,1,10,20,40,40")
    Path("large.txt").write_text("1,1,1000,20,40,40")
    with pytest.raises(DetrtError, match=message):
        scored(data, **options)
    assert not backend.seen


def test_a_txt_output_turns_tracking_on_and_can_be_read_as_labels():
    run_on_double(["clip.mp4"], ["out.txt"], classes=["person"])
    assert scored("out.txt", video="clip.mp4")["hota"] == pytest.approx(100)


def test_trails_turn_tracking_on_and_are_drawn():
    run_on_double(["clip.mp4"], ["{frame}.png"], classes=["person"], trails=True)
    bottom = person_at(0)[1] + SIDE
    assert (cv2.imread("000024.png")[bottom, 40:70] == class_colour(1)).all()
