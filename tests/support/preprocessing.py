"""Small labelled data sets, and the search for a model's preprocessing on them."""

import json

import cv2

from detrt.datasets.coco import Dataset
from detrt.export.preprocessing import find_preprocessing
from detrt.families.loading import load_detector


def write_coco(folder, examples):
    images, boxes = [], []
    for number, (image, xyxy, classes) in enumerate(examples):
        cv2.imwrite(str(folder / f"{number}.png"), image)
        images.append({"id": number, "file_name": f"{number}.png"})
        for (x1, y1, x2, y2), kind in zip(xyxy.tolist(), classes.tolist(), strict=True):
            boxes.append({"image_id": number, "category_id": kind, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": kind, "name": f"kind {kind}"} for kind in sorted({box["category_id"] for box in boxes})]
    (folder / "data.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return folder / "data.json"


def search(model, data, weights=None, **given):
    def load(**flags):
        return load_detector(model, weights, **flags)

    loaded, dataset = load(**given), Dataset.load(data)
    return find_preprocessing(loaded, load, given, dataset, dataset.category_ids(loaded.labels), None)
