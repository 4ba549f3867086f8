from dataclasses import replace

import numpy as np
import pytest

from detrt.core.detections import Detections
from detrt.datasets.coco import Dataset
from detrt.evaluation import precision
from detrt.evaluation.precision import Scored, difference
from tests.support.scores import pycocotools_stats

CATEGORIES = {1: 9, 2: 8, 3: 7}


@pytest.fixture
def dataset(labelled):
    data = Dataset.load(labelled)
    return replace(data, annotations=[box | {"iscrowd": int(box["id"] % 17 == 0)} for box in data.annotations])


def guesses(dataset, noise, seed=0):
    """Each true box twice, moved by `noise` pixels."""
    random, found = np.random.default_rng(seed), []
    for image in dataset.images:
        boxes = [box for box in dataset.annotations if box["image_id"] == image] * 2
        xywh = np.array([box["bbox"] for box in boxes])
        xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]) + random.normal(0, noise, xywh.shape)
        classes = np.int32([10 - box["category_id"] for box in boxes])
        found.append(Detections(np.float32(xyxy), np.float32(random.random(len(boxes))), classes))
    return found


def test_scoring_in_parts_gives_pycocotools_figures_with_crowds_ties_and_empty_frames(dataset, monkeypatch):
    monkeypatch.setattr(precision, "_IMAGES_AT_ONCE", 7)
    monkeypatch.setattr(precision, "_WEIGHTS_AT_ONCE", 1)
    found = [replace(each, confidence=each.confidence.round(1)) for each in guesses(dataset, 2)]
    found[7:14] = [each[:0] for each in found[7:14]]
    found[20] = found[20][np.zeros(130, int)]  # only 100 of a class count
    numbers = {image: number for number, image in enumerate(dataset.images)}
    content = {
        "images": [{"id": number} for number in numbers.values()],
        "categories": [{"id": id_} for id_ in dataset.categories],
        "annotations": [box | {"image_id": numbers[box["image_id"]]} for box in dataset.annotations],
    }
    results = [
        {"image_id": number, "category_id": CATEGORIES[kind], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for number, each in enumerate(found)
        for (x1, y1, x2, y2), kind, score in zip(
            each.xyxy.tolist(), each.class_id.tolist(), each.confidence.tolist(), strict=True
        )
    ]
    expected = pycocotools_stats(content, results)
    scored = Scored(dataset, CATEGORIES, found)
    assert list(scored.figures.values()) == pytest.approx(expected)
    assert scored.resampled(np.ones((2, len(found)))) == pytest.approx([expected[0]] * 2)


def test_exact_boxes_score_100_and_none_score_0(dataset):
    exact = [found[: len(found) // 2] for found in guesses(dataset, 0)]
    scored = Scored(dataset, CATEGORIES, exact)
    assert scored.figures == pytest.approx(dict.fromkeys(scored.figures, 100) | {"ap_large": None})
    assert scored.classes == pytest.approx({"Square": 100, "Disc": 100, "Triangle": 100})
    nothing = Scored(dataset, CATEGORIES, [found[:0] for found in exact])
    assert difference(nothing, scored).ap == pytest.approx(-100)


def test_a_resample_scores_as_the_repeated_images_do(dataset):
    found, names = guesses(dataset, 2), list(dataset.images)
    drawn = np.sort(np.random.default_rng(1).integers(len(names), size=len(names)))
    boxes = [
        box | {"image_id": new}
        for new, old in enumerate(drawn)
        for box in dataset.annotations
        if box["image_id"] == names[old]
    ]
    boxes = [box | {"id": number} for number, box in enumerate(boxes, 1)]
    repeated = replace(dataset, images=dict.fromkeys(range(len(drawn))), annotations=boxes)
    expected = Scored(repeated, CATEGORIES, [found[old] for old in drawn]).figures["ap"]
    repeats = np.bincount(drawn, minlength=len(names))[None].astype(float)
    assert Scored(dataset, CATEGORIES, found).resampled(repeats) == pytest.approx([expected])
    assert 20 < expected < 80


def test_the_interval_tells_a_real_loss_from_chance(dataset):
    first, twin, worse = (Scored(dataset, CATEGORIES, guesses(dataset, *each)) for each in ((2, 0), (2, 1), (3, 0)))
    assert vars(difference(first, first)) == {"ap": 0, "low": 0, "high": 0}
    assert difference(twin, first).low < 0 < difference(twin, first).high
    loss = difference(worse, first)
    assert loss.low < loss.ap < loss.high < 0
    assert loss.ap == pytest.approx(worse.figures["ap"] - first.figures["ap"])
