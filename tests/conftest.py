import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import cv2
import pytest
from hypothesis import settings

import detrt
from detrt.cuda.machine import open_driver
from detrt.errors import GpuUnavailableError
from tests.doubles.host_driver import HostDriver

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            open_driver()
        except GpuUnavailableError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DETRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def driver(request):
    return HostDriver() if request.param == "emulated" else open_driver()


@pytest.fixture(scope="session")
def tiny_model():
    from tests import shapes

    pytest.importorskip("torch")
    return shapes.trained()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder of images in which the tiny model finds things."""
    from tests import shapes

    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(6):
        cv2.imwrite(str(folder / f"{seed}.png"), shapes.scene(2000 + seed, (240, 160))[0])
    return folder


def _export_tiny(model, scenes, path, **options):
    from tests import shapes

    assert detrt.export_onnx(model, path, labels=shapes.LABELS, check=scenes, **options).checked
    return path


@pytest.fixture(scope="session")
def tiny_onnx(request, scenes, tmp_path_factory):
    """Where nothing can be exported, the same model as an earlier release exported it."""
    path = tmp_path_factory.mktemp("tiny") / "tiny.onnx"
    if not find_spec("onnxsim"):
        return shutil.copy(Path(__file__).parent / "formats/v1/model.onnx", path)
    return _export_tiny(request.getfixturevalue("tiny_model"), scenes, path)


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """The self-test's model, beside its folder `scenes`. It takes no training."""
    from detrt.workflows.doctor.selftest import write_samples

    return write_samples(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def tiny_batch_onnx(tiny_model, scenes, tmp_path_factory):
    """A batch of four, on a square canvas that holds both orientations."""
    return _export_tiny(tiny_model, scenes, tmp_path_factory.mktemp("tiny") / "batch.onnx", size=(192, 192), batch=4)


@pytest.fixture(scope="session")
def detr_onnx(tmp_path_factory):
    """The real DETR-R50 at a small size, in a batch of two."""
    path = tmp_path_factory.mktemp("detr") / "detr.onnx"
    assert detrt.export_onnx("detr-resnet-50", path, size=(416, 416), short_side=256, batch=2).checked
    return path


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """A COCO file beside its 80 images. Its category ids are not the tiny model's class ids."""
    from tests import shapes

    folder, images, boxes = tmp_path_factory.mktemp("labelled"), [], []
    for seed in range(80):
        image, xyxy, classes = shapes.scene(3000 + seed, (192, 128), count=4)
        cv2.imwrite(str(folder / f"{seed:02}.png"), image)
        images.append({"id": f"scene {seed}", "file_name": f"{seed:02}.png"})
        for (x1, y1, x2, y2), kind in zip(xyxy.tolist(), classes.tolist(), strict=True):
            boxes.append({"image_id": f"scene {seed}", "category_id": 10 - kind, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": 10 - kind, "name": name.title()} for kind, name in enumerate(shapes.LABELS) if kind]
    path = folder / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return path


@pytest.fixture(scope="session")
def tiny_int8(tiny_onnx, labelled):
    from detrt.workflows.calibrate import calibrate

    path = tiny_onnx.with_suffix(".int8.onnx")
    calibrate(tiny_onnx, labelled.parent, path)
    return path


@pytest.fixture(scope="session")
def panoptic_model():
    from tests import panoptic

    return panoptic.seeded()


@pytest.fixture(scope="session")
def panoptic_onnx(panoptic_model, tmp_path_factory):
    from tests import panoptic

    path = tmp_path_factory.mktemp("panoptic") / "panoptic.onnx"
    settings = {"segments": panoptic.QUERIES, "segment_threshold": panoptic.THRESHOLD, "stuff": panoptic.STUFF}
    assert detrt.export_onnx(panoptic_model, path, size=panoptic.CANVAS, short_side=192, batch=2, **settings).checked
    return path
