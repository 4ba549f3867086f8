import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import ANY

import PIL.Image
import pytest

from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.datasets.coco import Dataset
from detrt.video.sources.images import read_image, upright_size


def dataset(categories):
    return Dataset(Path("data.json"), {}, categories, [{"category_id": each, "iscrowd": 0} for each in categories])


def test_classes_match_by_name_and_the_rest_are_reported(caplog):
    assert dataset({7: "Person", 9: "car"}).category_ids(["background", "cars", "person"]) == {2: 7}
    assert "leaves them out: cars" in caplog.text


def test_unnamed_classes_match_by_id_unless_the_numberings_must_differ():
    assert dataset({1: "person", 2: "car"}).category_ids(["background", "class_1"]) == {1: 1}
    assert dataset({0: "person", 1: "car"}).category_ids(["LABEL_0"]) == {0: 0}
    with pytest.raises(DetrtError, match="--labels"):
        dataset({0: "person", 1: "car"}).category_ids(["background", "class_1"])


def changed(labelled, tmp_path, image=(), box=()):
    data = json.loads(labelled.read_text())
    data["images"][0].update(image)
    data["annotations"][0].update(box)
    (tmp_path / "a.json").write_text(json.dumps(data), encoding="utf-8-sig")
    return Dataset.load(tmp_path / "a.json", labelled.parent)


def test_what_labelling_tools_write_reads_as_the_clean_file(labelled, tmp_path):
    clean = Dataset.load(labelled)
    image = {"file_name": ".\\00.png", "width": "192", "height": 128}
    box = {"area": 0, "iscrowd": None, "id": 0, "category_id": str(clean.annotations[0]["category_id"])}
    odd = changed(labelled, tmp_path, image, box)
    assert (odd.images, odd.annotations) == (clean.images, clean.annotations)


@pytest.mark.parametrize(
    ("image", "box", "message"),
    [
        ({"id": "scene 1"}, {}, "repeats image or category ids"),
        ({"width": 384, "height": 256}, {}, "is 192x128, but .* labels it as 384x256"),
        ({"file_name": "instances.json"}, {}, "is not an image"),
        ({}, {"bbox": []}, "Annotation number 1"),
    ],
)
def test_what_would_give_a_wrong_ap_is_refused(labelled, tmp_path, image, box, message):
    with pytest.raises(DetrtError, match=message):
        changed(labelled, tmp_path, image, box)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_the_size_in_the_header_is_that_of_the_upright_image(tmp_path, suffix):
    (exif := PIL.Image.Exif())[0x112] = 6
    PIL.Image.new("RGB", (40, 20)).save(path := tmp_path / f"a{suffix}", exif=exif)
    assert upright_size(path) == size_of(read_image(path)) == (20, 40)


def rewritten(labelled, tmp_path, change, folder=None):
    """The labelled set with numbers for ids, after `change`."""
    data = json.loads(labelled.read_text().replace('"scene ', '"'))
    change(data)
    (tmp_path / "b.json").write_text(json.dumps(data))
    return Dataset.load(tmp_path / "b.json", folder or labelled.parent)


def each_box(convert, step=1):
    def change(data):
        for box in data["annotations"][::step]:
            box["bbox"] = convert(*box["bbox"])

    return change


def each_name(template):
    def change(data):
        for image in data["images"]:
            image["file_name"] = template.format(image["file_name"])

    return change


def namesake(name, step):
    def change(data):
        data["categories"].append({"id": 20, "name": name})
        squares = [box for box in data["annotations"] if box["category_id"] == 9]
        for box in squares[::step] if step else ():
            box["category_id"] = 20

    return change


def every_box_twice(data):
    data["annotations"] += [box | {"id": 1000 + number} for number, box in enumerate(data["annotations"])]


def one_box_again_in_another_spelling(data):
    box = data["annotations"][0]
    x, y, w, h = box["bbox"]
    data["annotations"].append(box | {"image_id": float(box["image_id"]), "bbox": [x + w, y + h, -w, -h]})


def crowds(categories):
    def change(data):
        for box in data["annotations"]:
            box["iscrowd"] = int(box["category_id"] in categories)

    return change


def float_ids(data):
    for box in data["annotations"]:
        box.update(image_id=float(box["image_id"]), category_id=f"{box['category_id']}.0")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (namesake("SQUARE", 3), "'Square' (id 9) and 'SQUARE' (id 20) count as one"),
        (namesake(" squ are\u00a0", 3), "count as one"),
        (namesake("Square", None), ""),
        (float_ids, ""),
        (every_box_twice, "320 of the 640 boxes in"),
        (one_box_again_in_another_spelling, "1 of the 321 boxes in"),
        (each_name("/data/set/images/{}"), ""),
        (each_name("C:\\Users\\me\\{}"), ""),
        (each_name("../upload/{}"), ""),
        (each_box(lambda x, y, w, h: [x + w, y + h, -w, -h], 4), "80 boxes in"),
    ],
)
def test_the_same_labels_saved_another_way_read_the_same(labelled, tmp_path, caplog, change, said):
    clean = rewritten(labelled, tmp_path, len)
    assert not caplog.text
    assert rewritten(labelled, tmp_path, change) == replace(clean, merged=ANY)
    assert said in caplog.text and bool(said) == bool(caplog.text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (each_box(lambda x, y, w, h: [x, float("nan"), w, h], 400), "1 of the 320 boxes hold NaN"),
        (each_box(lambda x, y, w, h: [x, y, None, h], 400), "hold NaN"),
        (each_box(lambda x, y, w, h: [x / 192, y / 128, w / 192, h / 128]), "normalised"),
        (each_box(lambda x, y, w, h: [x / 192, y / 128, w / 192, h / 128], 40), "8 of the 320 boxes are normalised"),
        (each_box(lambda x, y, w, h: [x / 1.92, y / 1.28, w / 1.92, h / 1.28]), "percent"),
        (each_box(lambda x, y, w, h: [x, y, x + w, y + h]), "corners"),
        (each_box(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), "centre"),
        (each_box(lambda x, y, w, h: [-1, -1, -1, -1], 400), "negative width"),
        (each_box(lambda *box: [3 * side for side in box]), "outside their images"),
        (lambda data: data["images"][1].update(file_name="day 2/00.png"), "both would be"),
        (crowds({7, 8, 9}), "no boxes to compare with: all 320 are marked iscrowd"),
    ],
)
def test_impossible_labels_are_refused_with_the_cause(labelled, tmp_path, change, cause):
    with pytest.raises(DetrtError, match=cause):
        rewritten(labelled, tmp_path, change)


def test_boxes_that_go_on_past_the_edge_are_kept(labelled, tmp_path, caplog):
    loaded = rewritten(labelled, tmp_path, each_box(lambda x, y, w, h: [x - 15, y - 15, w + 30, h + 30]))
    assert len(loaded.annotations) == 320
    assert "leave their images" in caplog.text


def test_the_folder_given_comes_before_an_absolute_path(labelled, tmp_path):
    shutil.copy(labelled.parent / "00.png", tmp_path)
    loaded = rewritten(labelled, tmp_path, each_name(f"{labelled.parent}/{{}}"), tmp_path)
    assert [loaded.images[id_].parent for id_ in "01"] == [tmp_path, labelled.parent]


def test_what_is_left_out_is_named_and_counted(labelled, tmp_path, caplog):
    def change(data):
        data["categories"].append({"id": 4, "name": "star"})
        for box, category in zip(data["annotations"], [4, 4, 4, 55], strict=False):
            box["category_id"] = category

    loaded = rewritten(labelled, tmp_path, change)
    assert loaded.left_out(loaded.category_ids(["background", "square", "disc", "triangle"])) == {"star": 3}
    assert "star (3 boxes)" in caplog.text
    assert "55 (1 box)" in caplog.text


def test_the_same_box_in_another_category_is_no_duplicate(labelled, tmp_path):
    def change(data):
        box = data["annotations"][0]
        data["annotations"].append(box | {"category_id": 7 if box["category_id"] != 7 else 8})

    assert len(rewritten(labelled, tmp_path, change).annotations) == 321


def test_a_class_with_only_crowds_has_no_boxes(labelled, tmp_path, caplog):
    loaded = rewritten(labelled, tmp_path, crowds({9}))
    assert loaded.category_ids(["background", "square", "disc", "triangle"]) == {2: 8, 3: 7}
    assert "leaves them out: square" in caplog.text
    with pytest.raises(DetrtError, match="other than crowds"):
        loaded.category_ids(["background", "square"])
