import pickle
from dataclasses import replace

import numpy as np
import pytest

from detrt.core.detections import Detections

PLAIN = Detections(np.float32([[0, 0, 4, 4]] * 3), np.float32([0.9, 0.8, 0.7]), np.int32([1, 0, 1]), ["bowl", "cup"])
TRACKED = replace(PLAIN, tracker_id=np.int32([7, 3, 12]))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda found: found[found.labels == "cup"], [7, 12]),
        (lambda found: found[1], [3]),
        (lambda found: found[:0], []),
        (lambda found: found.rescaled((4, 4), (8, 8)), [7, 3, 12]),
        (lambda found: pickle.loads(pickle.dumps(found)), [7, 3, 12]),
        (lambda found: Detections.from_records(found.to_records(), found.class_names), [7, 3, 12]),
    ],
)
def test_ids_stay_with_their_detections_and_none_appear_without_tracking(change, expected):
    ids = change(TRACKED).tracker_id
    assert (ids.tolist(), ids.dtype) == (expected, np.int32)
    assert change(PLAIN).tracker_id is None


def test_only_tracked_records_have_an_id():
    assert list(PLAIN.to_records()[0]) == ["xyxy", "confidence", "class_id", "label"]
    assert TRACKED.to_records()[0] == PLAIN.to_records()[0] | {"tracker_id": 7}


def test_supervision_gets_a_copy_of_the_ids():
    ids = TRACKED.to_supervision().tracker_id
    assert ids.tolist() == [7, 3, 12]
    assert not np.shares_memory(ids, TRACKED.tracker_id)
    assert PLAIN.to_supervision().tracker_id is None
