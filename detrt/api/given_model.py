"""The PyTorch model that a verb is given to export or to train: loaded, named and fitted to labelled images."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.datasets.coco import Dataset
from detrt.datasets.labels import given_labels
from detrt.export.naming import name_classes
from detrt.export.preprocessing import Flags, find_preprocessing, reloaded
from detrt.families.identify import family_named
from detrt.families.loading import load_detector
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel
    from detrt.training.learner import Learner

CHECK_IMAGES_FROM_DATA = 5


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


def learner_of(loaded: "LoadedModel") -> type["Learner"]:
    """That of its family. A model that cannot be trained is refused."""
    family = family_named(loaded.family)
    if family.learner is None:
        raise DetrtError(f"detrt cannot fine-tune a {family.title}. Train it with its own library, and export that.")
    learner_class = family.learner.load()
    learner_class.require_trainable(loaded)
    return learner_class


def load_for_training(
    model: Any, options: Mapping[str, Any], training: Dataset
) -> tuple["LoadedModel", type["Learner"]]:
    """The model, with the preprocessing that suits the classes it knows, and its family's learner."""
    given = GivenModel(model, options, training)
    loaded = given.loaded
    learner_class = learner_of(loaded)
    loaded.require_same_as_live(map(read_image, list(training.images.values())[:CHECK_IMAGES_FROM_DATA]))
    if known_classes := training.categories_of(loaded.labels):
        loaded.open_settings -= {"short_side", "stretch"}  # training adapts it to any size
        given.fit_preprocessing(training, known_classes, None, must_detect=False)
    return given.loaded, learner_class
