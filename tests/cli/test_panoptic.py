import json

import cv2
import numpy as np
import pytest
from pycocotools import mask as rle

from detrt import Detector, DetrtError
from detrt.families.detr.options import DetrOptions
from tests.support import panoptic


def test_run_draws_and_writes_the_segments_and_eval_scores_them(detrt, panoptic_onnx, tmp_path):
    frame = cv2.resize(panoptic.frames()[1], (431, 287))
    cv2.imwrite(str(tmp_path / "a.png"), frame)
    detrt("run", panoptic_onnx, "a.png", "-o", "drawn.png", "-o", "a.jsonl")
    with Detector(panoptic_onnx, backend="cpu") as detect:
        found = detect(frame)
    ids, line = found.segments.id_map(), json.loads((tmp_path / "a.jsonl").read_text())
    assert [record["segment_id"] for record in line["detections"]] == found.segments.id.tolist()
    assert np.array_equal(sum(it["id"] * rle.decode(it["segmentation"]) for it in line["segments"]), ids)
    changed = (cv2.imread(str(tmp_path / "drawn.png")) != frame).any(2)
    assert changed[ids > 0].mean() > 0.99 > 0.3 > changed[ids == 0].mean()
    one = found[found.segments.id == 1]
    assert np.array_equal(one.segments.id_map() > 0, ids == 1)
    assert np.array_equal(one.to_supervision().mask[0], ids == 1)

    (tmp_path / "truth").mkdir()  # its own segments, and for the rest one more of a class that it never finds
    cv2.imwrite(str(tmp_path / "truth" / "a.png"), np.dstack([0 * ids, 0 * ids, np.where(ids, ids, 200)]))
    classes = {it["segment_id"]: it["class_id"] for it in line["detections"] if it["segment_id"]} | {200: 24}
    segments = [{"id": id_, "category_id": kind, "bbox": [0, 0, 9, 9]} for id_, kind in classes.items()]
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": segments}],
        "categories": [{"id": i, "name": detect.labels[i], "isthing": i != 24} for i in set(classes.values())],
    }
    (tmp_path / "truth.json").write_text(json.dumps(content))
    assert "RQ" in detrt("eval", panoptic_onnx, "--data", "truth.json", "--json", "pq.json").stdout
    result = json.loads((tmp_path / "pq.json").read_text())
    assert (result["pq_things"], result["pq_stuff"], result["pq_classes"]["zebra"]) == (100, 0, 0)
    assert "zebra" not in result["classes"]


def test_class_ids():
    assert (DetrOptions(stuff="0, 5-7").stuff, DetrOptions(stuff="none").stuff) == ([0, 5, 6, 7], [])
    for text in "sky", "7-5", "":
        with pytest.raises(DetrtError, match="such as 0,92-200"):
            DetrOptions(stuff=text)
