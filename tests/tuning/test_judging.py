from dataclasses import astuple

import pytest

from detrt.datasets.coco import Dataset
from detrt.evaluation.verdict import Baseline
from detrt.tuning.estimates import Estimate
from detrt.tuning.judging import Detected, estimated_loss, steadied_by_drift
from tests.support import shapes
from tests.support.noisy_detections import noisy_detections


@pytest.mark.parametrize("has_labels", [True, False])
def test_only_labels_can_show_that_a_different_model_is_as_good(labelled, has_labels):
    dataset = Dataset.load(labelled)
    baseline = Baseline(dataset if has_labels else list(dataset.images.values()), shapes.LABELS, noisy_detections(0))
    original, different, worse = (
        Detected(found, baseline.score(found))
        for found in (baseline.found, noisy_detections(1, jitter=0.015), noisy_detections(0, missing=0.3))
    )
    assert estimated_loss(original, original).cautious == pytest.approx(0, abs=1e-6)
    assert (estimated_loss(different, original).cautious < 1) == has_labels
    assert estimated_loss(worse, original).loss > 1


def test_drift_steadies_a_measurement_but_cannot_overrule_it():
    assert astuple(steadied_by_drift(Estimate(1.3, 1), 0.3)) == pytest.approx((0.5, 0.5))
    assert steadied_by_drift(Estimate(3.7, 1), 0.3).cautious > 3.7
