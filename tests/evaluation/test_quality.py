"""PQ on maps small enough to work out by hand."""

import json

import cv2
import numpy as np
import pytest

from detrt import Detections, DetrtError
from detrt.core.segments import Segments
from detrt.datasets.coco import Dataset
from detrt.evaluation.quality import panoptic_quality, require_masks

LABELS = ["cat", "dog", "sky", "bird"]
CATEGORIES = [{"id": 10 * (i + 1), "name": name, "isthing": int(name != "sky")} for i, name in enumerate(LABELS)]
KINDS = {"c": 0, "k": 0, "C": 0, "d": 1, "s": 2, "b": 3}  # C is a crowd, and a dot is the void


def data_set(folder, row):
    ids = {letter: 70000 + 300 * number for number, letter in enumerate(KINDS) if letter in row}
    pixels = np.array([[list(ids.get(letter, 0).to_bytes(3, "big")) for letter in row]], np.uint8)
    (folder / "panoptic").mkdir()
    for path in folder / "panoptic" / "a.png", folder / "a.png":
        cv2.imwrite(str(path), pixels)
    segments = [
        {"id": id_, "category_id": 10 * (KINDS[letter] + 1), "iscrowd": letter == "C", "bbox": [0, 0, 1, 1]}
        for letter, id_ in ids.items()
    ]
    annotations = [{"image_id": 1, "file_name": "a.png", "segments_info": segments}]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations, "categories": CATEGORIES}
    (folder / "panoptic.json").write_text(json.dumps(content))
    return Dataset.load(folder / "panoptic.json")


def quality(dataset, row):
    letters = sorted(set(row) - {"."})
    classes, count = np.array([KINDS[letter] for letter in letters], np.int32), len(letters)
    cells = np.array([[[".", *letters].index(letter) for letter in row]], np.uint8)
    segments = Segments(np.arange(1, count + 1), classes == 2, cells, (4 * len(row), 4), (len(row), 1), 0)
    found = Detections(np.zeros((count, 4)), np.ones(count), classes, LABELS, segments)
    return panoptic_quality(dataset, dataset.categories_of(LABELS), [found])


@pytest.mark.parametrize(
    ("truth", "ours", "expected"),
    [
        ("ccccssss", "ccccssss", {"pq": 100, "sq": 100, "rq": 100}),
        ("ccccssss", "cccsssss", {"pq_things": 75, "pq_stuff": 80, "pq": 77.5, "rq": 100}),
        ("ccccssss", "cc..ssss", {"pq_things": 0, "pq": 50}),  # an IoU of one half is no match
        ("cccckkkk", "ccc.....", {"sq": 75, "rq": 200 / 3, "pq": 50, "pq_stuff": None}),
        ("cc......", "cccccccc", {"pq": 100}),  # the void is in no union
        ("cc......", "cc...kkk", {"pq": 100}),  # and what lies in it is not wrong
        ("ccCCCCss", "cc.kkkk.", {"pq_things": 100}),  # nor is a cat in a crowd of cats
        ("ccCCCCss", "cc.dddd.", {"pq_things": 50}),
        ("cccsssss", "cccbssss", {"pq_things": 50}),  # a class that the data lacks
        ("ccccssss", "........", {"pq": 0, "sq": 0, "rq": 0}),
    ],
)
def test_figures(tmp_path, truth, ours, expected):
    result = quality(data_set(tmp_path, truth), ours)
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_masks_that_do_not_belong_are_refused(tmp_path):
    dataset, mask = data_set(tmp_path, "ccss"), tmp_path / "panoptic" / "a.png"
    for width, message in (5, "not the size of its image"), (4, "has no pixel of its segment 70000"):
        cv2.imwrite(str(mask), np.ones((1, width), np.uint8))
        with pytest.raises(DetrtError, match=message):
            quality(dataset, "ccss")
    mask.unlink()
    with pytest.raises(DetrtError, match="in a folder of that name"):
        require_masks(dataset)
