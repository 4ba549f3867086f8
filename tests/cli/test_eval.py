import json
import shutil

import cv2
import pytest

from detrt import DetrtError, export_onnx
from detrt.api.evaluate import evaluate
from tests.support import shapes


def test_ap_matches_categories_by_name_and_the_difference_is_paired(detrt, tiny_onnx, tiny_int8, labelled, tmp_path):
    done = detrt("eval", tiny_int8, "--data", labelled, "--against", tiny_onnx, "--json", "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    assert 30 < result["ap"] < result["ap50"] <= 100
    assert (result["images"], result["ap_large"]) == (80, None)
    assert sum(result["classes"].values()) / 3 == pytest.approx(result["ap"])
    assert result["difference"]["ap"] == pytest.approx(result["ap"] - result["against"]["ap"])
    assert -3 < result["difference"]["low"] < result["difference"]["high"] < 3
    assert all(text in done.stdout for text in (f"{result['ap']:.2f}", "Triangle", "AP75", "95% interval", "Agreement"))
    assert [file.name for file in tmp_path.iterdir()] == ["a.json"]


def test_without_labels_it_draws_where_the_models_differ(detrt, tiny_model, tiny_onnx, scenes, clip, tmp_path):
    """The second model has two names exchanged, so only the third class can agree."""
    export_onnx(tiny_model, tmp_path / "b.onnx", labels=["background", "disc", "square", "triangle"], check=scenes)
    done = detrt("eval", "b.onnx", "--data", scenes, "--data", clip, "--against", tiny_onnx, "--json", "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    assert (result["images"], "ap" in result) == (14, False)
    assert 0.1 < result["agreement"]["share"] < 0.6
    assert result["worst"][0]["frame"] in done.stdout
    assert cv2.imread(str(tmp_path / "worst-frames" / "worst-6.jpg")).shape == (320, 960, 3)

    same = evaluate(tiny_onnx, scenes, against=tiny_onnx, worst=tmp_path / "worst-frames")
    assert (same["agreement"]["share"], same["worst"]) == (1, [])
    assert not list((tmp_path / "worst-frames").iterdir())


def test_a_picture_of_the_users_is_not_removed(tiny_onnx, scenes, tmp_path):
    shutil.copy(scenes / "0.png", tmp_path / "worst-3.jpg")
    with pytest.raises(DetrtError, match=r"worst-3\.jpg exists, and detrt did not write it"):
        evaluate(tiny_onnx, scenes, against=tiny_onnx, worst=tmp_path)


def test_two_models_that_find_nothing_do_not_agree(tiny_onnx, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), shapes.scene(0, count=0)[0])
    assert evaluate(tiny_onnx, tmp_path, against=tiny_onnx)["agreement"]["share"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data .", "AP needs labels"),
        ("--data data.json --size 320x320", "has its canvas already"),
        ("--data data.json --against absent.onnx", "absent.onnx does not exist"),
        ("--data data.json --json data.json", "would be overwritten"),
        ("--data other.json --json data.json", "holds no figures"),
        ("--data data.json", "Give the images' folder with --images"),
    ],
)
def test_bad_arguments(detrt, tiny_onnx, labelled, tmp_path, arguments, message):
    shutil.copy(labelled, tmp_path / "data.json")
    assert message in detrt("eval", tiny_onnx, *arguments.split(), fails=True).stderr
