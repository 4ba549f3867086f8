"""One model's pass over the frames of an evaluation, and its accuracy in them."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from detrt.core.detections import Detections
from detrt.core.segments import crowding
from detrt.datasets.coco import Dataset
from detrt.evaluation.passes import detect_all, detect_in_turn
from detrt.evaluation.precision import Scored
from detrt.evaluation.quality import panoptic_quality, require_masks
from detrt.evaluation.results import AccuracyFigures
from detrt.runtime.backend import Backend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelPass:
    name: str
    found: list[Detections]
    categories: dict[int, int]  # as `Dataset.category_ids` gives them
    quality: AccuracyFigures  # the panoptic ones, if the model and the data have masks

    def categories_among(self, wanted: Collection[int]) -> dict[int, int]:
        return {index: category for index, category in self.categories.items() if category in wanted}

    def add_figures(self, result: AccuracyFigures, scored: Scored) -> None:
        result.update(cast(AccuracyFigures, scored.figures))
        result["classes"] = scored.classes
        result.update(self.quality)


def run_pass(name: str, model: Backend, paths: Sequence[Path], dataset: Dataset | None, keep_masks: bool) -> ModelPass:
    """Masks are large, so each is scored as it comes, and kept only for a comparison with another model."""
    labels = model.manifest.labels
    panoptic = model.manifest.panoptic
    categories = dataset.category_ids(labels) if dataset else {}
    if not panoptic:
        return ModelPass(name, detect_all(model, paths), categories, {})

    found: list[Detections] = []
    segments_left_out: list[int] = []  # in each frame that had too many

    def recorded() -> Iterator[Detections]:
        for each in detect_in_turn(model, paths):
            found.append(each if keep_masks else replace(each, segments=None))
            if each.segments and each.segments.left_out:
                segments_left_out.append(each.segments.left_out)
            yield each

    quality: AccuracyFigures = {}
    if dataset and dataset.masks:
        require_masks(dataset)
        quality = panoptic_quality(dataset, dataset.categories_of(labels), recorded())
    else:
        if dataset:
            log.info("%s has boxes only. For PQ, give a COCO panoptic file.", dataset.path)
        for _ in recorded():
            pass
    if segments_left_out:
        advice = crowding(panoptic, max(segments_left_out))
        log.warning("In %d of the %d frames, masks ran out. %s", len(segments_left_out), len(found), advice)
    return ModelPass(name, found, categories, quality)
