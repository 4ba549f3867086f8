"""Toy stages in the real pipeline."""

import itertools
import threading
from contextlib import closing

import pytest

from detrt.core.errors import DetrtError
from detrt.runtime.pipeline import Pipeline, Stage
from detrt.runtime.stages import ConfidenceFilter
from detrt.video.capture.settings import SourceSettings
from detrt.video.feeds import Feeds
from detrt.video.sources import Frame, Source, find_sources
from tests.doubles.timed_backend import TimedBackend
from tests.support.commands import write_video
from tests.support.results import PICTURE


class Recorder(Stage):
    """Keeps the index of each frame that it is given."""

    def __init__(self, source):
        self.source = source.slug
        self.before = []
        self.after = []

    def before_detector(self, result):
        self.before.append(result.frame.index)

    def after_detector(self, result):
        self.after.append(result.frame.index)


class EveryThird(Stage):
    """Lets every third frame see the detector, and holds its boxes for the others."""

    def __init__(self):
        self._count = itertools.count()

    def before_detector(self, result):
        result.detected = next(self._count) % 3 == 0

    def after_detector(self, result):
        if result.detected:
            self._held = result.candidates
        else:
            assert not len(result.candidates)
            result.candidates = self._held


def results_of(names, stages_for, **options):
    backend = TimedBackend(**options)
    feeds = Feeds(find_sources(map(str, names), SourceSettings()))
    with closing(Pipeline(feeds, backend.manifest, backend.submit, stages_for).results()) as batches:
        yield from itertools.chain.from_iterable(batches)


def recording_into(recorders):
    def stages_for(source):
        recorders.append(Recorder(source))
        return recorders[-1:]

    return stages_for


@pytest.fixture
def clips(tmp_path):
    return write_video(tmp_path / "a.mp4", 5), write_video(tmp_path / "b.mp4", 4)


def test_each_file_has_its_own_state_even_within_one_batch(clips):
    recorders = []
    assert len(list(results_of(clips, recording_into(recorders), batch=4))) == 9
    assert [(each.source, each.after) for each in recorders] == [("a", [0, 1, 2, 3, 4]), ("b", [0, 1, 2, 3])]
    assert all(each.before == each.after for each in recorders)


def test_each_camera_has_its_own_state_and_a_reconnection_resets_it(monkeypatch):
    delivered = {"0": threading.Semaphore(0), "1": threading.Semaphore(0)}

    def frames(source, stop):
        for index in range(2 if source.name == "0" else 4):
            yield Frame(PICTURE, source.name, index, 0.0)
            while not delivered[source.name].acquire(timeout=0.05):
                if stop.is_set():
                    return
        if source.name == "0" and next(connections) == 0:
            raise DetrtError("It is off.")
        stop.wait()

    connections = itertools.count()
    monkeypatch.setattr(Source, "frames", frames)
    monkeypatch.setattr("detrt.video.feeds.FIRST_PAUSE", 0.01)
    recorders = []
    with closing(results_of([0, 1], recording_into(recorders), batch=2)) as results:
        for result in itertools.islice(results, 8):
            delivered[result.frame.source].release()
    seen = sorted((each.source, each.after) for each in recorders)
    assert seen == [("camera0", [0, 1]), ("camera0", [2, 3]), ("camera1", [0, 1, 2, 3])]


@pytest.mark.parametrize(("batch", "submitted"), [(1, [1, 1, 1, 1]), (4, [4])])
def test_a_frame_can_skip_the_detector(clips, batch, submitted):
    sizes = []
    results = list(
        results_of(
            clips,
            lambda source: [EveryThird(), ConfidenceFilter(0.0)],
            batch=batch,
            watch=lambda frames: sizes.append(len(frames)),
        )
    )
    assert sizes == submitted
    assert [result.frame.index for result in results if result.detected] == [0, 3, 0, 3]
    for earlier, result in itertools.pairwise(results):
        is_held = result.found.to_records() == earlier.found.to_records()
        assert len(result.found) == 5
        assert is_held != result.detected


def test_files_are_submitted_ahead_but_no_more_than_two_batches(clips):
    submissions = threading.Semaphore(0)
    recorders = []
    with closing(results_of(clips, recording_into(recorders), watch=lambda frames: submissions.release())) as results:
        next(results)
        assert submissions.acquire(timeout=60)
        assert submissions.acquire(timeout=60)  # the second, which nobody has asked for
        assert recorders[0].after == [0]
        assert len(recorders[0].before) <= 3
