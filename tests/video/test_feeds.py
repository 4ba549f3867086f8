"""Detector.stream against real servers, which are stalled, killed and restarted."""

import itertools
import os
import signal
import threading
import time
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

import cv2
import numpy as np
import pytest

from detrt import DetrtError
from detrt.video import feeds as feeds_module
from detrt.video.capture.settings import SourceSettings
from detrt.video.feeds import Feeds
from detrt.video.sources import Source
from tests.doubles.bindings import require
from tests.support.cameras import PASSWORD, Camera, capture_processes, dead_port, has_gstreamer, until
from tests.support.commands import write_video
from tests.support.results import PICTURE


def next_frame(feeds):
    return until(feeds.take)[0][0]


@pytest.mark.parametrize("kind", ["mjpeg", "rtsp"])
def test_a_camera_comes_back_after_a_stall_and_after_a_restart_at_another_size(backend, kind, caplog):
    require(kind == "mjpeg" or has_gstreamer(), "needs GStreamer's RTSP server")
    with (
        Camera(kind, PICTURE, password=PASSWORD) as camera,
        Feeds([Source.parse(camera.url, SourceSettings(timeout=1.5, hardware=False))], wait=True) as feeds,
    ):
        (status,), frames = feeds.statuses, [next_frame(feeds)]
        np.testing.assert_allclose(frames[0].image[60, 80], PICTURE[60, 80], atol=6)
        for break_it, mend_it in (camera.stall, camera.resume), (camera.kill, lambda: camera.start(PICTURE[:64])):
            break_it()
            until(lambda: status.state == "disconnected")
            feeds.take()
            mend_it()
            frames.append(next_frame(feeds))
    assert [frame.image.shape[0] for frame in frames] == [120, 120, 64]
    assert all(a.index < b.index and a.time < b.time and a.utc < b.utc for a, b in itertools.pairwise(frames))
    assert status.reconnections >= 2
    assert f"Lost camera {camera.name}. No frame came for 1.5 s" in caplog.text


def test_a_slow_loop_gets_the_newest_frame_and_a_count_of_those_dropped(backend):
    with Camera("mjpeg", PICTURE) as camera, closing(backend().stream(camera.url)) as stream:
        first, found = next(stream)
        assert (first.source, len(found)) == (camera.name, 5)
        assert abs((datetime.now(timezone.utc) - first.utc).total_seconds() - first.age) < 5
        time.sleep(1.5)
        second, _ = next(stream)
    assert second.dropped == second.index - first.index - 1 > 3


def test_sources_share_batches_and_a_dead_one_stalls_no_other(backend, tmp_path):
    batches, clip = [], write_video(tmp_path / "a.mp4", 12)
    detect = backend(batch=3, seconds=0.1, watch=lambda frames: batches.append({len(frame) for frame in frames}))
    with Camera("mjpeg", PICTURE) as one, Camera("mjpeg", PICTURE[:64]) as two, dead_port() as silent:
        silent.listen()
        names, from_file = [f"http://127.0.0.1:{silent.getsockname()[1]}", one.url, two.url, clip], []
        for frame, _ in itertools.islice(detect.stream(names, timeout=600), 1000):
            from_file += [frame.index] * (frame.utc is None)
            if len(from_file) == 12 and {120, 64} in batches:
                break
    assert from_file == list(range(12))
    assert {120, 64} in batches


def test_files_fill_batches_in_order_and_a_bad_one_is_raised_after_the_rest(backend, tmp_path):
    sizes, seen = [], []
    write_video(tmp_path / "1.mp4", 5)
    (tmp_path / "2.mp4").write_text("no video")
    cv2.imwrite(str(tmp_path / "3.png"), PICTURE)
    stream = backend(batch=4, watch=lambda frames: sizes.append(len(frames))).stream(tmp_path)
    with pytest.raises(DetrtError, match=r"1 of 3 files could not be read: .*2\.mp4"):
        seen.extend((Path(frame.source).name, frame.index) for frame, _ in stream)
    assert seen == [*(("1.mp4", index) for index in range(5)), ("3.png", 0)]
    assert sizes == [4, 2]


def test_no_camera_at_the_start_is_an_error_unless_we_wait(backend, monkeypatch, caplog):
    with pytest.raises(DetrtError, match="/dev/video57 does not exist"):
        next(backend().stream(57))

    def refuse(*_):
        raise DetrtError("It is off.")

    pauses = []
    monkeypatch.setattr(Source, "frames", refuse)
    monkeypatch.setattr(feeds_module, "LONGEST_PAUSE", 0.3)
    feeds = Feeds([Source.parse("57")], wait=True)
    monkeypatch.setattr(feeds._stop, "wait", lambda seconds: pauses.append(seconds) or time.sleep(0.001))
    with feeds:
        until(lambda: not feeds.take() and len(pauses) > 5)
    assert pauses[:5] == [0.05, 0.1, 0.2, 0.3, 0.3]
    assert caplog.text.count("It is off.") == 1


def test_crashes_and_a_hung_read_leave_no_thread_descriptor_or_process(backend, caplog):
    def held():
        return {thread for thread in threading.enumerate() if "detrt" in thread.name}, len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    with Camera("mjpeg", PICTURE) as camera:
        threads, descriptors = held()
        with Feeds([Source.parse(camera.url, SourceSettings(timeout=600))]) as feeds:
            next_frame(feeds)
            os.kill(*capture_processes(), signal.SIGKILL)
            until(lambda: feeds.statuses[0].reconnections)
            os.kill(*capture_processes(), signal.SIGSTOP)  # as a read that is stuck in a driver
        until(lambda: held()[0] <= threads and held()[1] <= descriptors and not capture_processes())
    assert "capture process died (Killed)" in caplog.text
