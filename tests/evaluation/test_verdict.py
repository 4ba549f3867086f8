import math
import shutil

import pytest

from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import sampled
from detrt.datasets.split import split
from detrt.evaluation.checks import CheckFailedError
from detrt.evaluation.precision import Difference
from detrt.evaluation.verdict import Baseline, UnjudgedError, held_out_frames, verdict_on
from tests.support import shapes
from tests.support.noisy_detections import noisy_detections


@pytest.mark.parametrize(
    ("change", "low", "high", "verdict"),
    [
        (-0.2, -0.9, 0.5, "passed"),
        (-0.2, -2.8, 2.5, "inconclusive"),
        (-1.3, -2.0, -0.6, "inconclusive"),
        (-1.3, -1.5, -1.1, "failed"),
        (-2.1, -9.0, 4.0, "failed"),  # a wide interval is no excuse
        (math.nan, math.nan, math.nan, "failed"),
    ],
)
def test_the_rule(change, low, high, verdict):
    assert verdict_on(Difference(change, low, high), max_drop=1) == verdict


@pytest.mark.parametrize("by", ["ap", "drift"])
def test_only_a_failed_model_is_refused(labelled, by):
    dataset = Dataset.load(labelled)
    baseline = Baseline(dataset if by == "ap" else list(dataset.images.values()), shapes.LABELS, noisy_detections(0))
    assert baseline.judge(noisy_detections(0), 1).verdict == "passed"

    damaged = noisy_detections(1, missing=0.3)
    failed = baseline.judge(damaged, 1)
    assert (failed.by, failed.frames) == (by, 80)
    with pytest.raises(CheckFailedError, match=r"It loses too much.*beyond the budget of 1"):
        failed.refuse_if_failed("It", "Mend it.")

    borderline = baseline.judge(damaged, -failed.change.ap)
    borderline.refuse_if_failed("It", "Mend it.")
    assert borderline.verdict == "inconclusive"
    assert "too little data" in str(borderline)
    assert baseline.judge(damaged, None).verdict is None


def test_a_few_detections_judge_nothing(labelled):
    with pytest.raises(UnjudgedError, match="20 detections"):
        Baseline([labelled] * 5, shapes.LABELS, noisy_detections(0, count=5)).require_enough(1)


@pytest.mark.parametrize("frames", [20, 256])
def test_a_folder_with_its_labels_holds_out_what_the_label_file_alone_does(labelled, frames, monkeypatch):
    """`export` is given the first, and `tune` the second."""
    dataset = Dataset.load(labelled)
    with sampled(sorted(dataset.images.values()), frames, stills=True) as samples:
        for_tune = held_out_frames(split(samples), dataset)
    monkeypatch.chdir(labelled.parent)
    with sampled(["."], frames) as samples:
        for_export = held_out_frames(split(samples), dataset)
    assert list(for_export.images) == list(for_tune.images)
    assert len(for_tune.images) == 0.4 * min(frames, 80)


def test_labelled_images_stand_in_for_other_frames_unless_they_were_fitted_to(labelled, scenes, tmp_path):
    dataset = Dataset.load(labelled)
    copy = shutil.copy(labelled.parent / "00.png", tmp_path)
    with sampled([copy, *sorted(scenes.iterdir())]) as samples:
        assert list(held_out_frames(split(samples), dataset).images) == list(dataset.images)[1:]
