import pytest

from detrt.engines.graph import load_model


def test_like_short_side_and_labels(detrt, clip, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(f"thing {number}" for number in range(91)))
    done = detrt(
        "export", "detr-resnet-50", "--like", clip, "--short-side", 200, "--labels", "labels.txt", "-o", "a.onnx"
    )
    assert done.stdout == "Wrote a.onnx: 320x224, 91 classes, checked.\n"
    assert load_model(tmp_path / "a.onnx")[1].labels[1] == "thing 1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export detr-resnet-50 -o a.engine", "must end in .onnx"),
        ("export detr-resnet-50 --size 800 -o a.onnx", "WIDTHxHEIGHT"),
        ("export detr-resnet-50 --size 9000x800 -o a.onnx", "between 1 and 4096"),
        ("export detr-resnet-50 --batch 0 -o a.onnx", "Choose 1 to 32"),
        ("export detr-resnet-50 --check . -o a.onnx", "holds no images"),
        ("export yolo -o a.onnx", "not a model name"),
        ("build absent.onnx", "absent.onnx does not exist"),
        ("build absent.onnx --precision fp8", "Choose fp32 or fp16"),
    ],
)
def test_bad_arguments(detrt, tmp_path, arguments, message):
    assert message in detrt(*arguments.split(), fails=True).stderr
    assert not list(tmp_path.iterdir())


def test_build_with_no_gpu_names_the_way_out(detrt, tiny_onnx):
    assert "--target sm86" in detrt("build", tiny_onnx, "-o", "a.engine", fails=True).stderr


def test_export_without_its_extra_names_the_command(detrt, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    assert 'pip install ".[export]"' in detrt("export", "detr-resnet-50", "-o", "a.onnx", fails=True).stderr
