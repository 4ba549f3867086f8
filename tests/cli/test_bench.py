import json

import cv2
import pytest


def test_one_table_says_which_to_deploy(detrt, tiny_onnx, tiny_batch_onnx, labelled, tmp_path):
    options = "--precision", "fp16,int8", "--fps", "2", "--streams", "3", "--seconds", "0.1", "--layers"
    done = detrt(
        "bench", tiny_onnx, tiny_batch_onnx, "--data", labelled, *options, "--json", "a.json", "--plot", "a.png"
    )
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [(row["batch"], row["precision"]) for row in rows] == [(1, "fp32"), (1, "int8"), (4, "fp32"), (4, "int8")]
    assert "has no FP16" in done.stderr
    assert all(text in done.stdout for text in ("AP", "p99", "holds the rate", "unknown", "only the worst seen"))
    for row in rows:
        assert (row["ap"] > 30, row["samples"], row["joules_per_frame"]) == (True, 15, None)
        assert row["holds_rate"] == (row["frame_to_boxes_ms"]["p99"] <= 500)
        assert list(row["stages_ms"]) == ["resize", "inference", "download", "drawing"]
        assert any(layer["name"].startswith("QLinearConv") for layer in row["layers"]) == (row["precision"] == "int8")
    assert cv2.imread(str(tmp_path / "a.png")).std() > 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--precision fp8", "Choose among"),
        ("--precision int8", "Add --calib"),
        ("--fps 0", "such as 30"),
        ("--plot a.txt", "End it in .png"),
        ("--source absent.mp4", "absent.mp4 does not exist"),
    ],
)
def test_bad_arguments(detrt, tiny_onnx, arguments, message):
    assert message in detrt("bench", tiny_onnx, *arguments.split(), fails=True).stderr


def test_no_image_both_calibrates_and_scores(tiny_onnx, labelled, monkeypatch):
    from detrt.api import bench as module

    seen = {}
    real_variants, real_detect = module.variants_of, module.detect_all

    def variants_of(models, precisions, *rest):
        seen["calibrated"] = set(rest[-1])
        return real_variants(models, ["fp32"], *rest)

    monkeypatch.setattr(module, "variants_of", variants_of)
    monkeypatch.setattr(
        module, "detect_all", lambda backend, paths: real_detect(backend, seen.setdefault("scored", paths))
    )
    module.bench(tiny_onnx, precision="int8", data=labelled, seconds=0.05, backend="cpu")
    assert (len(seen["calibrated"]), len(seen["scored"]), seen["calibrated"] & set(seen["scored"])) == (40, 40, set())
