from pathlib import Path

import pytest

from detrt.errors import DetrtError
from detrt.evaluation.coco import Dataset


def dataset(categories):
    return Dataset(Path("data.json"), {}, categories, [{"category_id": category} for category in categories])


def test_classes_match_by_name_and_the_rest_are_reported(caplog):
    assert dataset({7: "Person", 9: "car"}).category_ids(["background", "cars", "person"]) == {2: 7}
    assert "leaves them out: cars" in caplog.text


def test_unnamed_classes_match_by_id_unless_the_numberings_must_differ():
    assert dataset({1: "person", 2: "car"}).category_ids(["background", "class_1"]) == {1: 1}
    assert dataset({0: "person", 1: "car"}).category_ids(["LABEL_0"]) == {0: 0}
    with pytest.raises(DetrtError, match="--labels"):
        dataset({0: "person", 1: "car"}).category_ids(["background", "class_1"])
