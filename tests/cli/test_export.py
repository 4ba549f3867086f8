import json

import cv2
import pytest
import torch

from detrt.graph.model import load_model
from tests.doubles.machine import ROOT
from tests.support import shapes, zoo


def test_like_short_side_and_labels(detrt, clip, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(f"thing {number}" for number in range(91)))
    done = detrt(
        "export", "detr-resnet-50", "--like", clip, "--short-side", 200, "--labels", "labels.txt", "-o", "a.onnx"
    )
    assert done.stdout == "Wrote a.onnx: 320x224, checked.\n"
    assert load_model(tmp_path / "a.onnx")[1].labels[1] == "thing 1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export detr-resnet-50 -o a.engine", "must end in .onnx"),
        ("export detr-resnet-50 --size 800 -o a.onnx", "WIDTHxHEIGHT"),
        ("export detr-resnet-50 --size 9000x800 -o a.onnx", "between 1 and 4096"),
        ("export detr-resnet-50 --batch 0 -o a.onnx", "between 1 and 32"),
        ("export detr-resnet-50 --check . -o a.onnx", "holds no images"),
        ("export detr-resnet-50 --stretch 640 -o a.onnx", "--stretch is 640. Write it as WIDTHxHEIGHT"),
        ("export detr-resnet-50 --normalise 3 -o a.onnx", "Choose once, twice or none"),
        ("export yolo -o a.onnx", "not a file or a model name"),
        ("build absent.onnx", "absent.onnx does not exist"),
        ("build absent.onnx --precision fp8", "Choose fp32, fp16 or int8"),
    ],
)
def test_bad_arguments(detrt, tmp_path, arguments, message):
    assert message in detrt(*arguments.split(), fails=True).stderr
    assert not list(tmp_path.iterdir())


def test_build_with_no_gpu_names_the_way_out(detrt, tiny_onnx):
    assert "--target sm86" in detrt("build", tiny_onnx, "-o", "a.engine", fails=True).stderr


def test_export_without_its_extra_names_the_command(detrt, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    assert f"-m pip install -e '{ROOT}[export]'" in detrt("export", "detr-resnet-50", "-o", "a.onnx", fails=True).stderr


def test_a_factory_with_weights_coco_labels_and_ap(detrt, tiny_model, tmp_path):
    (tmp_path / "images").mkdir()
    data = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 10 * i, "name": shapes.LABELS[i]} for i in (1, 2, 3)],
    }
    for seed in range(20):
        frame, boxes, classes = shapes.scene(7000 + seed, count=seed % 3)
        cv2.imwrite(str(tmp_path / f"images/{seed}.png"), frame)
        data["images"].append({"id": f"frame {seed}", "file_name": f"{seed}.png"})
        for (x1, y1, x2, y2), kind in zip(boxes.tolist(), classes.tolist(), strict=True):
            box = {"image_id": f"frame {seed}", "category_id": 10 * kind, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            data["annotations"].append(box)
    (tmp_path / "data.json").write_text(json.dumps(data))
    torch.save({"model": tiny_model.state_dict()}, tmp_path / "tiny.pth")
    arguments = "export tests.support.shapes:untrained --weights tiny.pth --labels data.json --data data.json -o a.onnx"
    assert "--images" in detrt(*arguments.split(), fails=True).stderr
    done = detrt(*arguments.split(), "--images", "images", "--proposals", 40, env={"PYTHONPATH": str(ROOT)})
    manifest = load_model(tmp_path / "a.onnx")[1]
    assert manifest.labels == tuple(shapes.LABELS)
    assert 30 < manifest.accuracy["ap"] < manifest.accuracy["ap50"] > 80
    assert f"AP {manifest.accuracy['ap']:.1f}, " in done.stdout


def test_a_checkpoint_alone_prints_what_it_assumes(detrt, tmp_path):
    torch.save(zoo.classic_detector("mobilenet_v2").state_dict(), tmp_path / "a.pth")
    done = detrt("export", "a.pth", "--anchor-sizes", "16,32,64", "--short-side", 128, "-o", "a.onnx")
    assert "a.pth is a Faster R-CNN MobileNetV2" in done.stderr
    doubt, cure = done.stderr.splitlines()[-2:]
    assert "Assumed: frames normalised once, rgb order, " in doubt
    assert "--data instances.json" in cure
    assert "--eps" not in done.stderr
    assert "unconfirmed" in done.stdout
    assert "checked" not in done.stdout


def test_json_may_not_take_the_name_of_another_output(detrt, tiny_onnx, scenes):
    for words in ["tune", tiny_onnx, "--data", scenes], ["doctor"]:
        assert "another output" in detrt(*words, "-o", "a.onnx", "--json", "a.onnx", fails=True).stderr
