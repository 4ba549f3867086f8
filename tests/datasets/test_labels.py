import json

import pytest

from detrt.core.errors import DetrtError
from detrt.datasets.labels import fit_labels, read_labels


def coco(*categories, **more):
    return json.dumps(
        {"categories": [dict(zip(("id", "name", "supercategory"), c, strict=False)) for c in categories]} | more
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", "cat\n猫\n"),
        ("notepad.txt", "\ufeffcat \r\n\r\n猫\r\n\r\n"),
        ("background.txt", "__background__\ncat\n猫"),
        ("numbered.txt", "2: 猫\n1: cat"),
        ("from zero.txt", "0 cat\n1 猫"),
        ("header.txt", "Class names\ncat\n猫"),
        ("comment.txt", "# exported on Monday\ncat\n猫"),
        ("title.txt", "Pets, 2024\n1: cat\n2: 猫"),
        ("yaml.txt", "names:\n  - cat\n  - '猫'"),
        ("table.csv", "id,name\n2,猫\n1,cat"),
        ("sheet.csv", 'Pets;;\n;;\nclass_name;class_id;colour\n"猫";2;red\ncat;1;blue\n;;'),
        ("pandas.csv", ",label\n0,cat\n1,猫"),
        ("open images.csv", "LabelName,DisplayName\n/m/01yrx,cat\n/m/0bt9lr,猫"),
        ("open images v5.csv", "/m/01yrx,cat\n/m/0bt9lr,猫"),
        ("supercategory.csv", "id,supercategory,name\n1,pet,cat\n2,pet,猫"),
        ("id last.csv", "猫,1\ncat,0"),
        ("id last.tsv", "猫\t18\ncat\t1"),
        ("id last.txt", "background 0\n猫 2\ncat 1"),
        ("id last.yaml", "names:\n  猫: 1\n  cat: 0"),
        ("id last with header.csv", "name,id\n猫,2\ncat,1"),
        ("type.txt", "Type\ncat\n猫"),
        ("objects.txt", "Objects\ncat\n猫"),
        ("type.csv", "ID,Object type\n2,猫\n1,cat"),
        ("type and name.csv", "type,name,objects\npet,cat,90\npet,猫,12"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:128,0,0:head,tail:\n猫:::"),
        ("sorted labelmap.txt", "# label:color_rgb:parts:actions\ncat:9,0,0::\nbackground:0,0,0::\n猫:0,9,0::"),
        ("labelme.txt", "__ignore__\n_background_\ncat\n猫"),
        ("labelme.json", '["__ignore__", "_background_", "cat", "猫"]'),
        ("labelme ids.json", '{"__ignore__": -1, "_background_": 0, "cat": 1, "猫": 2}'),
        ("list.json", '["cat", "猫"]'),
        ("config.json", '{"id2label": {"1": "\\u732b", "0": "cat"}}'),
        ("coco.json", coco((2, "猫"), (1, "cat"))),
        ("sparse.json", coco((17, "cat"), (40, "猫"))),
        (
            "roboflow.json",
            coco((0, "pets", "none"), (1, "cat", "pets"), (2, "猫", "pets"), annotations=[{"category_id": 1}]),
        ),
    ],
)
def test_every_form_names_the_same_classes(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert fit_labels(read_labels(tmp_path / name), 3, True)[1:] == ("cat", "猫")


def test_tables_as_python_programs_hold_them():
    assert fit_labels({str(i): f"n{i}" for i in range(1, 12)}, 12, True)[:3] == ("background", "n1", "n2")
    assert fit_labels({"zebra": 1, "none": 2}, 3, True) == ("background", "zebra", "none")
    assert fit_labels({0: "background", 1: "a", 2: "b"}, 2, False) == ("a", "b")
    with pytest.raises(DetrtError, match="'no object' would name a real class"):
        fit_labels(["a", "b", "no object"], 3, False)


def test_names_may_begin_with_numbers_and_must_be_utf8(tmp_path):
    for names in ["30 km/h", "50 mph"], ["1 cent", "2 cent"]:
        (tmp_path / "labels.txt").write_text("\n".join(names))
        assert read_labels(tmp_path / "labels.txt") == names
    (tmp_path / "labels.txt").write_text("cat", encoding="utf-16")
    with pytest.raises(DetrtError, match="Save it as UTF-8"):
        read_labels(tmp_path / "labels.txt")


@pytest.mark.parametrize(
    "names",
    [
        ["grade 1", "grade 2"],
        ["Boeing 737", "Airbus 320"],
        ["Formula 1", "Boeing 737"],
        ["player 1"],
        ["objects"],
        ["object", "hand"],
        ["type A", "type B"],
    ],
)
def test_names_that_look_like_ids_or_headers_are_kept(tmp_path, names):
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels.txt") == names


def test_gaps_in_ids_and_detrs_slots():
    assert fit_labels({1: "a", 3: "b"}, 4, True) == ("background", "a", "class_2", "b")
    assert fit_labels({1: "a", 2: "b"}, 3, False) == ("class_0", "a", "b")
    assert fit_labels({1: "a", 2: "b"}, 2, False) == fit_labels(["a", "b", "no object"], 2, False) == ("a", "b")


@pytest.mark.parametrize(
    ("names", "has_background"),
    [
        (["a"], True),
        (["background", "a"], True),
        (["a", "b", "c"], True),
        (["a", "b"], False),
        ([], False),
        ({0: "a"}, True),
        ({1: "a", 3: "b"}, False),
    ],
)
def test_a_list_that_would_shift_the_names_is_refused(names, has_background):
    with pytest.raises(DetrtError, match="but the model has"):
        fit_labels(names, 3, has_background)


@pytest.mark.parametrize(
    "header", ["name", "Classes", "label_name", "id,name", "# labels", "Category:", "Type", "Objects"]
)
def test_a_header_does_not_make_up_for_a_missing_name(tmp_path, header):
    rows = ["1,cat", "2,dog"] if "," in header else ["cat", "dog"]
    (tmp_path / "labels.txt").write_text("\n".join([header, *rows]))
    with pytest.raises(DetrtError, match="2 class names"):
        fit_labels(read_labels(tmp_path / "labels.txt"), 3 if "," not in header else 1, False)


def test_a_class_may_be_called_as_a_header_is(tmp_path):
    for text in "1: name\n2: label", "class\n1: name\n2: label":
        (tmp_path / "labels.txt").write_text(text)
        assert read_labels(tmp_path / "labels.txt") == {1: "name", 2: "label"}
    for names in (
        ["bottle", "label", "cap"],
        ["name tag", "id"],
        list("#:,;-a"),
        ["tench, Tinca tinca", "label, sticker"],
    ):
        (tmp_path / "labels.txt").write_text("\n".join(names))
        assert read_labels(tmp_path / "labels.txt") == names


@pytest.mark.parametrize("rows", [5, 91])
def test_ids_name_their_rows_in_a_head_that_is_too_large(rows):
    labels = fit_labels({1: "a", 2: "b", 3: "c"}, rows, False)
    assert (labels[:5], len(labels)) == (("class_0", "a", "b", "c", "class_4"), rows)


def test_cocos_80_names_in_a_row_do_not_name_its_91_slots():
    with pytest.raises(DetrtError, match="but the model has 91"):
        fit_labels({index: f"n{index}" for index in range(80)}, 91, False)
