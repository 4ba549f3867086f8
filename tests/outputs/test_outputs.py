import errno
import itertools
import os
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from detrt import Detector
from detrt.core.errors import DetrtError
from detrt.outputs import files, writers
from detrt.outputs.base import Output
from detrt.outputs.names import Protected
from detrt.outputs.plan import plan_outputs
from detrt.outputs.writers import OutputWriter
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import IMAGE_SUFFIXES, Source, read_image
from tests.support.cameras import Camera, until
from tests.support.commands import decode, lines, write_video
from tests.support.results import PICTURE, result, run_on_double

CAMERA = Source.parse("0")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(target, results, segment=None):
    (output,) = plan_outputs([target], [CAMERA], Protected([]), segment, ())
    for item in results:
        output.write(item)
    output.close(True)


def names(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_segments_are_named_by_source_and_time_and_each_starts_at_zero(tmp_path):
    record("new/{source}/a.mp4", map(result, [0, 0.1, 1.7, 2.2, 2.3, 9]), segment=2)
    assert names(tmp_path) == [f"new/camera0/a-20300102T12000{second}Z.mp4" for second in (0, 2, 9)]
    times = [[round(moment, 3) for moment, _ in decode(name)] for name in names(tmp_path)]
    assert times == [[0, 0.1, 1.7], [0, 0.1], [0]]


def test_a_restart_never_overwrites_a_live_recording(tmp_path):
    for moment in 0.01, 0.02:
        for target in "a.jsonl", "shots/":
            record(target, [result(moment)])
    shots = [f"shots/camera0-20300102T120000Z-000000{suffix}.jpg" for suffix in ("-2", "")]
    assert names(tmp_path) == ["a-2.jsonl", "a.jsonl", *shots]
    assert lines(tmp_path / "a.jsonl")[0]["utc"] == "2030-01-02T12:00:00.010Z"


def test_a_change_of_resolution_is_fitted_into_the_recording_unstretched():
    record("a.mp4", [result(0), result(1, np.full((480, 320, 3), 255, np.uint8))])
    (_, first), (_, second) = decode("a.mp4")
    assert first[-18:, :100].std() > 30  # the FPS and latency line
    assert second.shape == first.shape
    assert second[:90, :76].min() > 230 and second[:90, 84:].max() < 25


@pytest.mark.parametrize(
    ("target", "sources", "segment", "message"),
    [
        ("a.mp4", ["0", "1"], None, r"Name it a-\{source\}.mp4"),
        ("{camera}.mp4", ["0"], None, r"A name takes \{source\}"),
        ("a.json", ["0"], None, "For a camera, write .jsonl"),
        ("a.mp4", ["0"], 0, "at least 1"),
        ("-", ["0"], 5, "no recording to divide"),
        ("rtsp://me:secret@127.0.0.1/a.mp4", ["0"], None, "not a URL"),
        ("./", ["b.png", "in.jpg"], None, "holds input images"),
        ("link.png", ["in.jpg"], None, "link.png is also an input"),
        ("in.jpg/", ["0"], None, "it is a file"),
    ],
)
def test_what_cannot_work_is_refused_in_advance(tmp_path, target, sources, segment, message):
    for name in "in.jpg", "b.png":
        (tmp_path / name).touch()
    (tmp_path / "link.png").symlink_to("in.jpg")
    with pytest.raises(DetrtError, match=message):
        plan_outputs(
            [target], [Source.parse(s, SourceSettings()) for s in sources], Protected(tmp_path.iterdir()), segment, ()
        )


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_an_image_of_any_kind_is_written_or_else_refused_in_advance(suffix):
    try:
        (output,) = plan_outputs([f"{{frame}}{suffix}"], [CAMERA], Protected([]), None, ())
    except DetrtError as error:
        assert ".jpg or .png" in str(error)
        assert suffix in (".heic", ".heif", ".hif", ".gif", ".avif", ".apng")
    else:
        output.write(result(0))
        assert read_image(Path(f"000000{suffix}")).shape == PICTURE.shape


def test_each_video_gets_its_own_file_and_a_partial_name_never_replaces_an_input(backend, tmp_path):
    backend()
    before = [
        write_video(tmp_path / name, count).read_bytes() for name, count in (("a.mp4", 3), ("a-out.partial.mp4", 5))
    ]
    run_on_double(["a.mp4", "a-out.partial.mp4"], ["{source}-out.mp4"])
    assert [len(decode(name)) for name in ("a-out.mp4", "a-out.partial-out.mp4")] == [3, 5]
    assert [(tmp_path / name).read_bytes() for name in ("a.mp4", "a-out.partial.mp4")] == before
    data = (tmp_path / "a-out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat") and b"moof" not in data


class Stuck(Output):
    def __init__(self):
        super().__init__("stuck.mp4", [CAMERA])
        self.free, self.written = threading.Event(), []

    def write(self, result):
        self.free.wait(60)
        self.written.append(result.frame.index)


def test_a_slow_output_skips_live_frames_and_says_so_once(caplog):
    writer = OutputWriter(Stuck(), live=True)
    for index in range(100):
        writer.put(result(index / 10))
    writer.output.free.set()
    writer.end(True)
    writer.join(None)
    assert writer.skipped == 100 - len(writer.output.written) > 90
    assert caplog.text.count("stuck.mp4 cannot keep up") == 1


@pytest.mark.parametrize(("name", "read"), [("a.mp4", decode), ("a.jsonl", lines)])
def test_a_full_disk_leaves_a_readable_file_and_recording_resumes(monkeypatch, tmp_path, caplog, name, read):
    room, moments = [3000], iter(range(10_000))

    def write_what_fits(descriptor, data):
        written = os.write(descriptor, data[: room[0]])
        room[0] -= written
        if written < len(data):
            raise OSError(errno.ENOSPC, "No space left on device")

    def feed_until(condition):
        until(lambda: writer.put(result(next(moments) / 2)) or condition())

    monkeypatch.setattr(files, "_write_all", write_what_fits)
    monkeypatch.setattr(writers, "RETRY_SECONDS", 0.05)
    writer = OutputWriter(*plan_outputs([name], [CAMERA], Protected([]), None, ()), live=True)
    feed_until(lambda: writer.problem and writer.skipped > 10)
    room[0] = 1 << 30
    feed_until(lambda: not writer.problem)
    writer.end(True)
    writer.join(None)
    assert caplog.text.count(f"Cannot write {name}: No space left on device") == 1
    assert names(tmp_path) == [name.replace(".", "-2."), name]
    assert all(read(file) for file in tmp_path.iterdir())


def test_the_last_frames_before_an_outage_reach_the_disk(monkeypatch):
    monkeypatch.setattr(writers, "_SILENT_SECONDS", 0.01)
    writer = OutputWriter(*plan_outputs(["a.mp4"], [CAMERA], Protected([]), None, ()), live=True)
    for item in map(result, [0, 0.1, 0.2]):
        writer.put(item)
    item.status.state = "disconnected"
    until(lambda: Path("a.mp4").exists() and b"mdat" in Path("a.mp4").read_bytes())
    assert len(decode("a.mp4")) == 3
    writer.end(True)
    writer.join(None)


def test_a_stopped_run_does_not_replace_a_whole_file(backend, tmp_path, monkeypatch):
    def interrupted(detector, feeds, tracking):
        with closing(results(detector, feeds, tracking)) as batches:
            yield next(batch for batch in batches if batch)
        raise KeyboardInterrupt

    backend()
    results = Detector.results
    monkeypatch.setattr(Detector, "results", interrupted)
    write_video(tmp_path / "clip.mp4", 5)
    (tmp_path / "old.jsonl").write_text("whole")
    with pytest.raises(KeyboardInterrupt):
        run_on_double(["clip.mp4"], ["old.jsonl", "new.jsonl"], overwrite=True)
    assert (tmp_path / "old.jsonl").read_text() == "whole"
    assert len(lines(tmp_path / "old.partial.jsonl")) == len(lines(tmp_path / "new.jsonl")) == 1


def test_a_file_beside_a_camera_is_finished_when_it_ends(backend, tmp_path):
    def stop_when_finished(frames):
        if (tmp_path / "clip-out.mp4").exists() or next(turns) > 600:
            raise DetrtError(f"stopped with {names(tmp_path)}")

    turns = itertools.count()
    backend(watch=stop_when_finished)
    write_video(tmp_path / "clip.mp4", 5)
    with Camera("mjpeg", PICTURE) as camera, pytest.raises(DetrtError, match=r"'clip-out\.mp4'"):
        run_on_double([camera.url, "clip.mp4"], ["{source}-out.mp4"])
    assert len(decode("clip-out.mp4")) == 5


def test_a_folder_of_inputs_is_no_output(tmp_path):
    with pytest.raises(DetrtError, match="holds input images"):
        plan_outputs(["./"], [Source.of_file("x.png", SourceSettings())], Protected([]), None, ())
