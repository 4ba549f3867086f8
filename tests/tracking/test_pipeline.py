"""Tracking around the detector: live sources, memory, options and errors."""

import itertools
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

import detrt
from detrt.core.errors import DetrtError
from detrt.core.matching import pairwise_iou
from detrt.tracking import look_ahead
from detrt.video.sources import Frame, Source
from tests.doubles.replay_backend import fingerprint
from tests.support.cameras import until
from tests.support.commands import write_video
from tests.support.street import RATE, Street, walking


class Cameras:
    """Live sources that send a frame when the test has had the last, and a detector that waits for the test."""

    def __init__(self, streets, replay, monkeypatch, frames_a_connection=None):
        self.streets = streets
        self.may_finish = threading.Semaphore(0)
        self.futures = []
        self._has_ended = False
        self._wanted = {name: threading.Semaphore(0) for name in streets}
        self._replay = replay
        self._length = frames_a_connection
        submit = replay.submit
        start = detrt.tracking.worker.DetectorWorker.start
        monkeypatch.setattr(replay, "submit", lambda frames: self.may_finish.acquire(timeout=60) and submit(frames))
        monkeypatch.setattr(Source, "frames", lambda source, stop=None: self._frames(source, stop))
        monkeypatch.setattr("detrt.video.feeds.FIRST_PAUSE", 0.01)
        monkeypatch.setattr("detrt.tracking.worker.DetectorWorker.start", lambda *a, **k: self._note(start(*a, **k)))

    def _note(self, future):
        self.futures.append(future)
        return future

    def _frames(self, source, stop=None):
        street = self.streets[source.name]
        for index in itertools.islice(itertools.count(), self._length):
            image = street.image(index)
            self._replay.known[fingerprint(image)] = street.detections(index)
            yield Frame(image, source.name, index, index / RATE, RATE, captured=index / RATE)
            while not self._wanted[source.name].acquire(timeout=0.02):
                if stop.is_set() if stop else self._has_ended:
                    return
        raise DetrtError("It is off.")

    def finish_one(self):
        for future in itertools.islice((each for each in self.futures if not each.done()), 1):
            self.may_finish.release()
            until(future.done)

    def stream(self, count, **options):
        with detrt.Detector("none.onnx", backend="cpu") as detect, closing(detect.stream(self.streets, **options)) as s:
            try:
                for frame, found in itertools.islice(s, count):
                    yield frame, found
                    self._wanted[frame.source].release()
            finally:
                self._has_ended = True
                self.may_finish.release(100)


@pytest.mark.parametrize("every", [3, "auto"])
def test_live_frames_never_wait_and_a_late_result_is_carried_to_the_present(replay, monkeypatch, every):
    street = Street([walking(20, 50, 3)])
    cameras = Cameras({"0": street}, replay, monkeypatch)
    for frame, found in cameras.stream(14, every=every):
        if frame.index <= 12:
            assert (frame.detected, len(found)) == (frame.index == 0, 0)
            frame.image[:] = 0  # a caller may draw on a frame that the detector still needs
        if frame.index == 12:
            cameras.finish_one()
    assert found.tracker_id.tolist() == [1]
    assert pairwise_iou(street.boxes(13)[0][None], found.xyxy) > 0.9  # the detector's own box is 39 pixels behind


def test_a_reconnection_never_joins_two_objects(replay, monkeypatch):
    cameras = Cameras({"0": Street([walking(100, 50)])}, replay, monkeypatch, frames_a_connection=3)
    ids = []
    for _, found in cameras.stream(6, every="auto"):
        ids.append(found.tracker_id.tolist())
        cameras.finish_one()
    assert ids == [[], [1], [1], [], [2], [2]]


def test_the_busy_camera_gets_the_detector_and_none_starves(replay, monkeypatch):
    streets = {str(number): Street([walking(100, 50)], seed=number, size=(160, 120)) for number in (1, 2, 3)}
    streets["0"] = Street([walking(20, 20, 0.2)], pan=lambda index: 3 * (index % 8), size=(160, 120))
    cameras = Cameras(streets, replay, monkeypatch)
    monkeypatch.setattr("detrt.tracking.worker.DetectorWorker.seconds", 1000.0)
    monkeypatch.setattr("detrt.tracking.pipeline._STALLED_FRAMES", 1e6)
    detections = Counter()
    for turn, (frame, _) in enumerate(cameras.stream(4 * 220, every="auto")):
        detections[frame.source] += frame.detected
        if turn % 40 == 39:  # the detector manages three frames a second
            cameras.finish_one()
    assert detections["0"] >= detections.total() / 2
    assert min(detections.values()) >= 2


def test_a_file_beside_a_camera_waits_for_the_detector_and_the_camera_does_not(replay, monkeypatch, tmp_path):
    path = str(write_video(tmp_path / "a.mp4", 2))
    cameras = Cameras({"0": Street([]), path: Street([walking(20, 50, 3)], seed=1)}, replay, monkeypatch)
    live_frames = 0
    of_file = []
    for frame, found in cameras.stream(10_000, every=3):
        if frame.source == path:
            of_file.append((frame.detected, found.tracker_id.tolist()))
        else:
            live_frames += 1
        if live_frames <= 20:
            assert not of_file
        else:
            cameras.finish_one()
        if len(of_file) == 5:
            break
    assert of_file == [(index % 3 == 0, [1]) for index in range(5)]


def test_a_batch_is_filled_with_the_frames_that_need_the_detector(follow, replay, monkeypatch):
    sizes = []
    submit = replay.submit
    monkeypatch.setattr(replay, "manifest", replace(replay.manifest, batch=4))
    monkeypatch.setattr(replay, "submit", lambda frames: sizes.append(len(frames)) or submit(frames))
    monkeypatch.setattr("detrt.video.feeds._IDLE_SECONDS", 60)
    results = follow(Street([walking(20, 50, 2)]), 32, every=4)
    assert [found.tracker_id.tolist() for _, found in results] == [[1]] * 32
    assert sizes == [4, 4]


def test_an_error_of_the_live_detector_reaches_the_caller(replay, monkeypatch):
    def fail(frames):
        raise DetrtError("The GPU fell off the bus.")

    monkeypatch.setattr(replay, "submit", fail)
    cameras = Cameras({"0": Street([])}, replay, monkeypatch)
    with pytest.raises(DetrtError, match="fell off"):
        for _ in cameras.stream(5, every="auto"):
            cameras.finish_one()


def test_look_ahead_holds_a_bounded_number_of_bytes(follow, monkeypatch):
    street = Street([walking(100, 50)])
    monkeypatch.setattr(look_ahead, "MAX_BYTES", 5 * street.image(0).nbytes)
    held = []
    release = look_ahead.LookAhead.release

    def counting(self, everything=False):
        released = release(self, everything)
        held.append(len(self._frames))
        return released

    monkeypatch.setattr(look_ahead.LookAhead, "release", counting)
    assert [len(found) for _, found in follow(street, 30, every=25)] == [1] * 30
    assert max(held) == 5


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "often", "2.5", 10**6])
def test_every_is_checked(replay, every):
    with pytest.raises(DetrtError, match=r"every.*Give auto, or a whole number"):
        detrt.Detector("none.onnx", backend="cpu").stream("a.mp4", every=every)
