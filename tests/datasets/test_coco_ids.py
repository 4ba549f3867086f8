import json
import logging
from pathlib import Path

import pytest

from detrt import DetrtError, evaluate
from detrt.api.arguments import RunArguments
from detrt.api.run import run
from detrt.datasets.coco_ids import IdsFromLabels, IdsFromNames
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Source
from tests.support.scores import pycocotools_stats

MODEL = str(Path(__file__).parents[1] / "formats/v1/model.onnx")


def sources(*names, **settings):
    return [Source.of_file(name, SourceSettings(**settings)) for name in names]


def listing(path, *names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    path.write_text(json.dumps({"images": images, "categories": [{"id": 0, "name": "Cat"}]}))
    return path


def test_pycocotools_scores_the_results_as_eval_does(labelled, tmp_path):
    content = json.loads(labelled.read_text())
    ids = {image["id"]: 11 * number % 80 for number, image in enumerate(content["images"])}
    for entry in content["images"]:
        entry.update(id=ids[entry["id"]], file_name=f"D:\\cvat\\{entry['file_name']}")
    for entry in content["categories"]:
        entry["id"] -= 7
    for number, box in enumerate(content["annotations"], 1):
        box.update(id=number, image_id=ids[box["image_id"]], category_id=box["category_id"] - 7)
        box.update(area=box["bbox"][2] * box["bbox"][3], iscrowd=0)
    (labels := tmp_path / "labels.json").write_text(json.dumps(content))
    outputs = [tmp_path / "out.json"]
    run(RunArguments(model=MODEL, sources=[str(labelled.parent)], outputs=outputs, ids=labels, backend="cpu"))
    ap = pycocotools_stats(content, json.loads((tmp_path / "out.json").read_text()))[0]
    assert 1 < ap == pytest.approx(evaluate(MODEL, labelled, backend="cpu")["ap"], abs=0.2)  # rounded scores tie


def test_without_a_file_no_two_images_share_an_id_and_the_rule_is_said(caplog):
    ids = IdsFromNames(sources("1.png", "01.png", "007.png", "a.png"))
    assert list(ids.images.values()) == ["1", "01", 7, "a"]
    with caplog.at_level(logging.INFO, "detrt"):
        ids.learn_classes(["cat"])
    assert caplog.text.count("--ids") == 1


def test_namesakes_are_told_apart_by_their_folders_and_the_rest_is_reported(tmp_path, caplog):
    labels = listing(tmp_path / "a.json", "/old/b/1.png", "a/1.png", "gone.png")
    ids = IdsFromLabels(sources("a/1.png", "b/1.png", "c/1.png"), labels)
    ids.learn_classes(["background", "cat", "dog"])
    assert (ids.images, ids.categories) == ({"a/1.png": 1, "b/1.png": 0}, {1: 0})
    assert all(part in caplog.text for part in ("does not list: c/1.png", "1 more images", "lacks: dog"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (sources("a/1.png", "b/1.png"), "cannot be told"),
        (sources("2.png"), "lists none"),
        (sources("1.mp4"), "names images"),
        (sources("1.png", flip="180"), "would not fit"),
    ],
)
def test_ids_that_would_be_wrong_are_refused(tmp_path, given, message):
    with pytest.raises(DetrtError, match=message):
        IdsFromLabels(given, listing(tmp_path / "a.json", "1.png"))
