from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detrt.core.detections import Detections
from detrt.datasets.mot import TrackLabels
from detrt.evaluation.hota import score_tracks
from detrt.outputs.formats import MotResults
from detrt.runtime.pipeline import Result
from detrt.video.sources import Frame

FRAMES = 40
LEFT, MIDDLE, RIGHT = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


def tracks(boxes_by_id, confidence=0.9):
    count = len(boxes_by_id)
    xyxy = np.float32(list(boxes_by_id.values())).reshape(-1, 4)
    scores = np.broadcast_to(np.float32(confidence), count)
    return Detections(xyxy, scores, np.ones(count, np.int32), ["", "person"], tracker_id=np.int32(list(boxes_by_id)))


def crowd(random):
    """Label lines and a poor tracker's results: it is off, misses, invents and changes ids. Some frames are empty."""
    roles = [(1, 1)] * 7 + [(0, 1), (0, 2), (0, 6), (0, 7), (0, 8), (0, 9), (0, 12)]
    corners = random.uniform(0, 120, (len(roles), 2))
    sides = random.integers(20, 50, (len(roles), 2))
    speeds = random.uniform(-2, 2, (len(roles), 2))
    ids = 3 * np.arange(1, len(roles) + 1)
    lines = []
    found = []
    for frame in range(1, FRAMES + 1):
        boxes = {1000 + frame // 4: np.tile(random.integers(0, 120, 2), 2) + np.array([0, 0, 30, 30])}
        for index, (marked, class_id) in enumerate(roles):
            corner = (corners[index] + frame * speeds[index]).round()
            if frame % 13 and random.random() < 0.9:
                lines.append(",".join(map(str, [frame, index + 1, *corner, *sides[index], marked, class_id, 1])))
            if random.random() < 0.05:
                ids[index] = ids.max() + 1
            if random.random() < 0.8:
                boxes[ids[index]] = np.hstack([corner, corner + sides[index]]) + random.integers(-5, 6, 4)
        found.append(tracks(boxes if frame % 11 else {}))
    return lines, found


@pytest.mark.parametrize(("seed", "benchmark"), [(0, "MOT17"), (1, "MOT17"), (2, "MOT20")])
def test_hota_is_trackevals_on_the_results_that_run_writes(tmp_path, seed, benchmark):
    trackeval = pytest.importorskip("trackeval")
    lines, found = crowd(np.random.default_rng(seed))
    name = f"{benchmark}-01"
    labels = tmp_path / name / "gt/gt.txt"
    results = tmp_path / f"detrt/data/{name}.txt"
    for path in labels, results:
        path.parent.mkdir(parents=True)
    labels.write_text("\n".join(lines))
    with results.open("wb") as file:
        for index, each in enumerate(found):
            MotResults(file.write).write(Result(Frame(None, name, index, 0), each, each, None), None)

    folders = {"GT_FOLDER": str(tmp_path), "TRACKERS_FOLDER": str(tmp_path), "SKIP_SPLIT_FOL": True}
    dataset = trackeval.datasets.MotChallenge2DBox(
        folders | {"BENCHMARK": benchmark, "SEQ_INFO": {name: FRAMES}, "TRACKERS_TO_EVAL": ["detrt"]}
    )
    data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("detrt", name), "pedestrian")
    expected = trackeval.metrics.HOTA().eval_sequence(data)
    figures = score_tracks(TrackLabels.load(labels), found)
    for key in "HOTA", "DetA", "AssA":
        assert 10 < figures[key.lower()] < 90
        assert figures[key.lower()] == pytest.approx(100 * expected[key].mean(), abs=1e-9)


def test_a_change_of_id_costs_association_only():
    labels = TrackLabels.of_tracks([tracks({1: LEFT})] * 4, Path())
    figures = score_tracks(labels, [tracks({id_: LEFT}) for id_ in (7, 7, 9, 9)])
    assert figures == pytest.approx({"ap": 100, "ap50": 100, "hota": 100 * 0.5**0.5, "deta": 100, "assa": 50})


@pytest.mark.parametrize(("class_id", "expected"), [(8, 100), (9, 50)])
def test_a_detection_on_an_unscored_box_is_false_unless_that_is_a_distractor(tmp_path, class_id, expected):
    (tmp_path / "gt.txt").write_text(f"1,1,0,0,10,10,1,1,1\n1,2,20,0,10,10,0,{class_id},1\n1,3,40,0,10,10,0,1,1\n")
    figures = score_tracks(TrackLabels.load(tmp_path / "gt.txt"), [tracks({2: MIDDLE, 1: LEFT}, [0.9, 0.6])])
    assert (figures["ap"], figures["deta"]) == pytest.approx((expected, expected))


@pytest.mark.parametrize("found", [Detections.from_records([], []), tracks({1: RIGHT})])
def test_finding_nothing_right_scores_zero(found):
    assert set(score_tracks(TrackLabels.of_tracks([tracks({1: LEFT})], Path()), [found]).values()) == {0}


def test_only_the_frames_that_are_given_count():
    found = [tracks({}), tracks({1: LEFT}), tracks({1: RIGHT})]
    labels = TrackLabels.of_tracks(found, Path())
    assert list(score_tracks(labels, found[:2]).values()) == pytest.approx([100] * 5)
    assert set(score_tracks(labels, found[:1]).values()) == {None}


@pytest.mark.parametrize("ids", [None, np.int32([-1, -1])])
def test_detections_need_ids_of_their_own(ids):
    found = tracks({1: LEFT, 2: RIGHT})
    with pytest.raises(ValueError, match="tracker_id of its own"):
        score_tracks(TrackLabels.of_tracks([found], Path()), [replace(found, tracker_id=ids)])
