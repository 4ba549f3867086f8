"""What a student is taught: the teacher's detections as objects and as doubts, for the classes seen often enough."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.classes import name_key
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.matching import pairwise_iou
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import evenly
from detrt.distillation.footage import Shot
from detrt.distillation.roles import Roles
from detrt.distillation.teacher import Looks
from detrt.evaluation.verdict import CONFIDENT
from detrt.training.examples import Boxes, Doubts

# A class needs so many boxes, in so many frames.
MIN_BOXES = 20
MIN_CLASS_FRAMES = 10

SURE = 0.8  # of a class's median confidence. DETR is 0.99 sure of what another model scores 0.7
UNSURE = 0.4  # of the confidence that is sure; below this is background
USUAL_CERTAINTY = 0.9
MOST_POWER = 10
SAME_OBJECT = 0.6  # the overlap between two looks' boxes
DUPLICATE = 0.8  # and between two boxes of one look


def fused(first: Detections, second: Detections) -> Detections:
    """The mean of two looks. An object that only one of them found has half of its confidence."""
    xyxy = first.xyxy.copy()
    confidence = first.confidence / 2
    overlaps = pairwise_iou(first.xyxy, second.xyxy) * (first.class_id[:, None] == second.class_id)
    is_free = np.ones(len(second), bool)
    for index in np.argsort(-first.confidence).tolist():
        merits = is_free * (overlaps[index] > SAME_OBJECT) * overlaps[index] * second.confidence
        if merits.any():
            partner = merits.argmax()
            is_free[partner] = False
            xyxy[index] = (xyxy[index] + second.xyxy[partner]) / 2
            confidence[index] += second.confidence[partner] / 2
    rest = second[is_free]
    return Detections(
        np.vstack([xyxy, rest.xyxy]),
        np.concatenate([confidence, rest.confidence / 2]),
        np.concatenate([first.class_id, rest.class_id]),
        first.class_names,
    )


def _usual_confidences(found: Sequence[Detections], classes: int) -> NDArray[np.float32]:
    """Each class's median, among confident detections."""
    confidence = np.concatenate([each.confidence for each in found])
    class_id = np.concatenate([each.class_id for each in found])
    usual = np.full(classes, CONFIDENT, np.float32)
    for index in np.unique(class_id[confidence > CONFIDENT]).tolist():
        usual[index] = np.median(confidence[(class_id == index) & (confidence > CONFIDENT)])
    return usual


def _without_duplicates(found: Detections) -> Detections:
    found = found[np.argsort(-found.confidence, kind="stable")]
    is_same = (pairwise_iou(found.xyxy, found.xyxy) > DUPLICATE) & (found.class_id[:, None] == found.class_id)
    return found[~np.triu(is_same, 1).any(0)]


@dataclass(frozen=True)
class Lesson:
    roles: Roles  # only the frames that were labelled
    looks: Looks
    labels: Sequence[str]  # the teacher's
    usual: NDArray[np.float32]  # by class id: the teacher's median confidence
    sure: NDArray[np.float32]  # and the least confidence of an object
    classes: dict[int, str]  # those that are taught
    examples: dict[str, int]  # how many boxes each class has to train on, taught or not

    @classmethod
    def of(cls, roles: Roles, looks: Looks, labels: Sequence[str], conf: float | None) -> "Lesson":
        roles = Roles(*([shot for shot in shots if shot in looks.first] for shots in roles))
        usual = _usual_confidences([looks.first[shot] for shot in roles.training], len(labels))
        sure = np.maximum(SURE * usual, CONFIDENT) if conf is None else np.full_like(usual, conf)
        every_class = cls(roles, looks, labels, usual, sure, dict(enumerate(labels)), {})
        objects = [every_class.objects(every_class.found(shot)) for shot in roles.training]
        counts = np.array([np.bincount(each.class_id, minlength=len(labels)) for each in objects])  # [frames, classes]
        boxes = counts.sum(0)
        is_common = (boxes >= MIN_BOXES) & (np.count_nonzero(counts, 0) >= MIN_CLASS_FRAMES)
        commonest_first = np.argsort(-boxes, kind="stable").tolist()
        examples = {labels[index]: int(boxes[index]) for index in commonest_first if boxes[index]}
        classes = {index: labels[index] for index in np.flatnonzero(is_common).tolist()}
        if not classes:
            seen = f"only {listing(examples)}" if examples else "nothing to learn"
            raise DetrtError(
                f"In the {len(objects)} frames to train on, the teacher finds {seen}. A class needs {MIN_BOXES} boxes "
                f"in {MIN_CLASS_FRAMES} frames. Give footage with more objects, or lower --conf."
            )
        if len(set(map(name_key, classes.values()))) < len(classes):
            raise DetrtError("Two of the teacher's classes have one name. Choose among them by id, with --classes.")
        return replace(every_class, classes=classes, examples=examples)

    def found(self, shot: Shot) -> Detections:
        """The teacher's best word on a frame."""
        first = self.looks.first[shot]
        return fused(first, self.looks.second[shot]) if shot in self.looks.second else first

    def of_classes(self, found: Detections) -> Detections:
        return found[np.isin(found.class_id, list(self.classes))]

    def objects(self, found: Detections) -> Detections:
        found = self.of_classes(found)
        has_area = (found.xyxy[:, 2:] > found.xyxy[:, :2]).all(1)
        return _without_duplicates(found[has_area & (found.confidence >= self.sure[found.class_id])])

    def certainty(self, objects: Detections) -> NDArray[np.float32]:
        """Confidences, spread out so that a class's usual one is 0.9. DETR's crowd against 1, but their order tells."""
        usual = self.usual[objects.class_id].clip(max=0.999)
        power = np.clip(np.log(USUAL_CERTAINTY) / np.log(usual), 1, MOST_POWER)
        return ((objects.confidence / usual) ** power * USUAL_CERTAINTY).clip(0, 1).astype(np.float32)

    def unsure(self, found: Detections) -> Boxes:
        """The boxes that may be objects. Another box on a sure object is not among them."""
        found = self.of_classes(found)
        sure = self.sure[found.class_id]
        is_unsure = (UNSURE * sure <= found.confidence) & (found.confidence < sure)
        is_new = (pairwise_iou(found.xyxy, self.objects(found).xyxy) < SAME_OBJECT).all(1)
        return found.xyxy[is_unsure & is_new]

    def training_doubts(self) -> list[Doubts]:
        found = map(self.found, self.roles.training)
        return [Doubts(self.unsure(each), self.certainty(self.objects(each))) for each in found]

    def training_boxes(self) -> tuple[list[Size], list[Boxes]]:
        """Each training frame's size, and its objects."""
        shots = self.roles.training
        return [shot.size for shot in shots], [self.objects(self.found(shot)).xyxy for shot in shots]

    def training_set(self) -> Dataset:
        return self.dataset({shot: self.found(shot) for shot in self.roles.training}, "the teacher's labels")

    def validation_set(self) -> Dataset:
        """If the validation frames hold no object, a few of the training frames stand in."""
        shots = self.roles.validation
        if not any(len(self.objects(self.found(shot))) for shot in shots):
            occupied = [shot for shot in self.roles.training if len(self.objects(self.found(shot)))]
            shots = evenly(occupied, MIN_CLASS_FRAMES)
        return self.dataset({shot: self.found(shot) for shot in shots}, "the teacher's labels")

    def dataset(self, found: Mapping[Shot, Detections], title: str) -> Dataset:
        """The objects among these detections, as labels. The categories are the teacher's class ids."""
        annotations: list[dict[str, object]] = []
        for number, each in enumerate(map(self.objects, found.values())):
            for (left, top, right, bottom), category in zip(each.xyxy.tolist(), each.class_id.tolist(), strict=True):
                width = right - left
                height = bottom - top
                box = {"bbox": [left, top, width, height], "area": width * height, "iscrowd": 0}
                annotations.append(box | {"id": len(annotations) + 1, "image_id": number, "category_id": category})
        return Dataset(Path(title), dict(enumerate(shot.path for shot in found)), dict(self.classes), annotations)


def listing(examples: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count} box{'' if count == 1 else 'es'})" for name, count in examples.items())
