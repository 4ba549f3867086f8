"""The PyTorch model that `export`, `finetune` and `tune` are given: loaded, named and fitted to labelled images."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from detrt.core.canvas import Size
from detrt.datasets.coco import Dataset
from detrt.datasets.labels import given_labels
from detrt.export.naming import name_classes
from detrt.export.preprocessing import Flags, find_preprocessing, reloaded
from detrt.families.loading import load_detector


class GivenModel:
    def __init__(self, model: Any, options: Mapping[str, Any], dataset: Dataset | None) -> None:
        """`options` are those of `CheckpointOptions` and `ModelOptions`. `dataset` names classes that have no names."""
        self._settings = dict(options)
        labels = given_labels(self._settings.pop("labels", None))
        self._load = partial(load_detector, model)
        self.loaded = self._load(**self._settings)
        name_classes(self.loaded, labels, dataset.path if dataset else None)

    def fit_preprocessing(
        self, dataset: Dataset, categories: Mapping[int, int], canvas: Size | None, *, must_detect: bool = True
    ) -> Flags:
        """Loads the model again with any settings that are clearly better on `dataset`, and returns those."""
        found = find_preprocessing(
            self.loaded, self._load, self._settings, dataset, categories, canvas, must_detect=must_detect
        )
        self.loaded = reloaded(self.loaded, self._load, self._settings, found)
        return found
