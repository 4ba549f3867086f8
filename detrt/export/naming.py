"""Gives a loaded model's classes their names."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from detrt.datasets.labels import Labels, fit_labels, has_names, named_by_data

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel

log = logging.getLogger(__name__)

_LABELS_SHOWN = 8


def coco_labels() -> list[str]:
    """COCO's 91 slots. torchvision lists them with each of its detectors' weights."""
    from torchvision.models.detection import SSD300_VGG16_Weights

    return ["background", *SSD300_VGG16_Weights.COCO_V1.meta["categories"][1:]]


def name_classes(loaded: "LoadedModel", labels: Labels | Literal["coco"] | None, data: Path | None) -> None:
    """After `labels`; or else, if they have no names, after the categories of the COCO file `data`."""
    classes = len(loaded.labels)
    if labels is not None:
        names = coco_labels() if labels == "coco" else loaded.padded_labels(labels)
        loaded.labels = fit_labels(names, classes, loaded.has_background)
    elif data:
        loaded.labels = named_by_data(loaded.labels, data, loaded.has_background)

    shown = ", ".join(f"{index} {label}" for index, label in enumerate(loaded.labels[:_LABELS_SHOWN]))
    more = f", ... {classes - 1} {loaded.labels[-1]}" if classes > _LABELS_SHOWN else ""
    hint = "" if has_names(loaded.labels) else " To name them, add --labels FILE."
    log.info("Classes: %s%s.%s", shown, more, hint)
