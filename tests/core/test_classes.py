import json
import pickle

import numpy as np
import pytest

from detrt import Detections, DetrtError
from detrt.core.classes import class_mask, learnt_classes, name_key

NAMED = {0: "N/A", 1: "person", 13: "stop sign", 17: "cat", 26: "hat", 27: "backpack", 53: "apple"}
NAMED |= {67: "dining table", 71: "door", 77: "cell phone", 83: "N/A", 90: "toothbrush"}
COCO = [NAMED.get(index, f"thing {index}") for index in range(91)]


@pytest.mark.parametrize("wanted", ["door", "Hat", "0", 0, "71", "N/A", "n/a"])
def test_a_slot_that_coco_leaves_empty_is_an_error_and_is_not_listed(wanted):
    with pytest.raises(DetrtError, match="never learnt") as raised:
        class_mask(["person", wanted], COCO)
    listing = str(raised.value).partition("It has")[2]
    assert listing.count("(") == 80
    assert "person (1)" in listing and "door" not in listing and "N/A" not in listing


def test_other_models_keep_their_doors_and_their_class_0():
    assert class_mask(["door", 0], ["hat", "door", "cat"]).tolist() == [True, True, False]
    assert learnt_classes(["__background__", "door", "N/A"]) == {1: "door"}
    with pytest.raises(DetrtError, match="empty"):
        class_mask([], COCO)


@pytest.mark.parametrize(
    ("wanted", "advice"),
    [
        ("people", "mean 'person'"),
        ("persons", "mean 'person'"),
        ("cats", "mean 'cat'"),
        ("table", "mean 'dining table'"),
        ("phone", "mean 'cell phone'"),
        ("doors", "It has: person"),
        (91, "It has: person"),
    ],
)
def test_advice(wanted, advice):
    with pytest.raises(DetrtError, match=advice):
        class_mask([wanted], COCO)


def test_case_and_spacing_do_not_tell_names_apart():
    assert np.flatnonzero(class_mask(["Stop_Sign", " cellphone", "dining-table"], COCO)).tolist() == [13, 67, 77]
    assert len({name_key(name) for name in ("1_12", "11_2", "A", "A-", "-1", "1")}) == 6


def test_labels_select_as_an_array_does_and_are_a_list():
    found = Detections(np.zeros((3, 4), np.float32), np.float32([0.9, 0.8, 0.4]), np.int32([1, 0, 1]), ["bowl", "cup"])
    assert found[found.labels == "cup"].labels == ["cup", "cup"]
    assert found[found.labels != "cup"].labels == ["bowl"]
    assert len(found[(found.labels == "cup") & (found.confidence > 0.5)]) == 1
    assert len(found[:0][found[:0].labels == "cup"]) == 0
    assert isinstance(found.labels, list) and found.labels != ["cup"] and "cup" in found.labels
    assert json.dumps(found.labels) == '["cup", "bowl", "cup"]' and str(found.labels) == "['cup', 'bowl', 'cup']"
    assert pickle.loads(pickle.dumps(found.labels)) == found.labels
    with pytest.raises(DetrtError, match=r"np\.isin"):
        found[found.labels == ["cup", "bowl"]]
