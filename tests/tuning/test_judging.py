import numpy as np
import pytest

from detrt.core.detections import Detections
from detrt.datasets.coco import Dataset
from detrt.evaluation.gate import Gate
from detrt.tuning.judging import Detected, estimated_loss, held_out
from tests.support import shapes


def detections(seed, jitter=0.02, missing=0.0, count=80):
    """The labelled scenes' own boxes, as a detector with noise of its own would give them."""
    random, found = np.random.default_rng(seed), []
    for number in range(count):
        _, boxes, classes = shapes.scene(3000 + number, (192, 128), count=4)
        boxes = boxes + jitter * random.normal(size=boxes.shape) * (boxes[:, 2:3] - boxes[:, :1])
        found.append(Detections(boxes, random.uniform(0.6, 1, 4), classes)[random.random(4) >= missing])
    return found


def gate(frames, count=80):
    return Gate(lambda _: detections(0, count=count), shapes.LABELS, frames, 1)


@pytest.fixture(params=["ap", "drift"])
def frames(request, labelled):
    dataset = Dataset.load(labelled)
    return dataset if request.param == "ap" else list(dataset.images.values())


def test_the_verdict_needs_the_whole_interval(frames):
    judge = gate(frames)
    assert held_out(judge, detections(0), 1).verdict == "passed"
    damaged = held_out(judge, detections(1, missing=0.3), 1)
    assert damaged.verdict == "failed"
    borderline = held_out(judge, detections(1, missing=0.3), -damaged.change.ap)
    assert borderline.verdict == "inconclusive"
    assert "too little data" in borderline.text


def test_a_few_detections_pass_nothing(labelled):
    assert held_out(gate([labelled] * 5, 5), detections(0, count=5), 1).verdict == "inconclusive"


def test_only_labels_can_show_that_a_different_model_is_as_good(frames):
    judge = gate(frames)
    original, other = (Detected(found, judge.score(found)) for found in (judge.expected, detections(1, jitter=0.015)))
    assert estimated_loss(original, original).cautious == pytest.approx(0, abs=1e-6)
    assert (estimated_loss(other, original).cautious < 1) == isinstance(frames, Dataset)
    worse = detections(0, missing=0.3)
    assert estimated_loss(Detected(worse, judge.score(worse)), original).loss > 1
