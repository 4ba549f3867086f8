"""What `inspect` does for a model of any family."""

from dataclasses import replace

import pytest

from detrt import DetrtError, inspect
from detrt.graph.integrity import sealed
from detrt.graph.model import load_model, with_manifest


def test_a_model_of_an_unknown_family_is_not_taken_for_a_known_one(tiny_onnx, scenes, labelled, tmp_path, caplog):
    graph, manifest = load_model(tiny_onnx)
    path = tmp_path / "later.onnx"
    path.write_bytes(sealed(with_manifest(graph, replace(manifest, family="later"))))
    result = inspect(path, scenes / "0.png", output=tmp_path)
    assert [stage["stage"] for stage in result["stages"]] == ["network"]
    assert (list(result["pictures"]), "anchors" in result) == (["detections"], False)
    assert "does not know the model family 'later'" in caplog.text
    with pytest.raises(DetrtError, match="finds none in"):
        inspect(path, data=labelled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": (1, 2, 3)}, "Give X1,Y1,X2,Y2"),
        ({"box": (9, 9, 3, 3)}, "Give X1,Y1,X2,Y2"),
        ({"point": (500, 3)}, "within 240x160"),
        ({"point": (5, 3), "image": None}, "places in an image"),
        ({"output": __file__}, "is not a folder"),
        ({"conf": 50}, "between 0 and 1"),
    ],
)
def test_bad_input(tiny_onnx, scenes, tmp_path, options, message):
    with pytest.raises(DetrtError, match=message):
        inspect(tiny_onnx, **{"image": scenes / "0.png", "output": tmp_path} | options)
