import numpy as np
import pytest

from detrt.core.detections import Detections
from detrt.core.matching import ENGINE, SAME_PIXELS, compare


def boxes(count, shift=0.0, score=0.9, class_id=1):
    left = np.arange(count, dtype=np.float32)[:, None] * 100 + shift
    xyxy = left + np.array([0, 0, 50, 50], np.float32)
    return Detections(xyxy, np.full(count, score, np.float32), np.full(count, class_id, np.int32), ("a", "b", "c"))


@pytest.mark.parametrize(
    ("reference", "candidate", "verdict"),
    [
        (boxes(3), boxes(3, shift=0.05), "passed"),
        (boxes(3), boxes(3, shift=0.2), "failed"),
        (boxes(3), boxes(3, score=0.902), "failed"),
        (boxes(3), boxes(3, class_id=2), "failed"),
        (boxes(3), boxes(3, score=np.nan), "failed"),
        (boxes(3), boxes(3, shift=np.nan), "failed"),
        (boxes(3), boxes(0), "failed"),
        (boxes(0), boxes(1), "failed"),
        (boxes(2), boxes(1), "failed"),
        (boxes(3), boxes(3)[[0, 0, 1, 1, 2, 2]], "failed"),
        (boxes(0), boxes(0), "inconclusive"),
        (boxes(2, score=0.01), boxes(2, score=0.01), "inconclusive"),
        (boxes(9), boxes(8), "inconclusive"),
        (boxes(100), boxes(99), "passed"),
        (boxes(100), boxes(90), "failed"),
    ],
)
def test_verdicts(reference, candidate, verdict):
    assert compare([(reference, candidate)], SAME_PIXELS).verdict == verdict


@pytest.mark.parametrize(
    ("moved", "total", "verdict"), [(2, 9, "passed"), (1, 1, "inconclusive"), (5, 9, "inconclusive"), (3, 3, "failed")]
)
def test_swaps_are_allowed_only_as_a_minority(moved, total, verdict):
    candidate = boxes(total)
    candidate.xyxy[:moved] += 6
    agreement = compare([(boxes(total), candidate)], ENGINE["fp16"])
    assert (agreement.swapped, agreement.verdict) == (moved, verdict)


def test_an_engine_that_suppresses_nothing_fails():
    assert compare([(boxes(3), boxes(3)[[0, 1, 2] * 4])], ENGINE["fp16"]).verdict == "failed"


def test_a_score_just_either_side_of_the_floor_is_no_disagreement():
    agreement = compare([(boxes(1, score=0.31), boxes(1, score=0.29))], ENGINE["fp16"])
    assert (agreement.matched, agreement.missed, agreement.extra) == (1, 0, 0)


def test_detections_subset_rescale_and_round_trip():
    found = boxes(3)
    assert [len(found[index]) for index in (1, slice(2), found.confidence > 1)] == [1, 2, 0]
    assert found.rescaled((240, 240), (480, 120)).xyxy[2].tolist() == [400, 100, 480, 120]
    assert Detections.from_records(found.to_records(), found.class_names).to_records() == found.to_records()
