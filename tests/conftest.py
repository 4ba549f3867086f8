import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import cv2
import pytest
from filelock import FileLock
from hypothesis import settings

import detrt
from detrt.core.errors import GpuUnavailableError
from detrt.cuda.machine import open_driver
from detrt.video import feeds
from tests.doubles import bindings
from tests.doubles.host_driver import HostDriver
from tests.doubles.machine import emulated_machine
from tests.doubles.timed_backend import TimedBackend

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


@pytest.fixture(autouse=True)
def python_wording(monkeypatch):
    """Errors name keywords, even after a test that called the command line's `main` in this process."""
    monkeypatch.setattr("detrt.core.wording._keeps_flags", False)


@pytest.fixture(scope="session", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def driver(request):
    return HostDriver() if request.param == "emulated" else open_driver()


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives each test process its own copy of a slow file, which only the first of them makes.

    DETRT_TEST_FILES names a folder in which to keep them between runs, while the code that makes them stays the same.
    `.ci/jetpack` finds there the files that it has no PyTorch to make.
    """
    base = tmp_path_factory.getbasetemp()
    shared = Path(os.environ.get("DETRT_TEST_FILES") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))
    shared.mkdir(exist_ok=True)

    def copy_of(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                make(shared / name)
        return Path(shutil.copy(shared / name, tmp_path_factory.mktemp(Path(name).stem)))

    return copy_of


@pytest.fixture(scope="session")
def tiny_model(made_once):
    from tests.support import shapes

    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    model = shapes.untrained()
    model.load_state_dict(
        torch.load(made_once("tiny.pth", lambda path: torch.save(shapes.trained().state_dict(), path)))
    )
    with torch.no_grad():  # its pooler takes its scales from the first image that it sees
        model.eval()([torch.zeros(3, 128, 128)])
    return model


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder of images in which the tiny model finds things."""
    from tests.support import shapes

    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(6):
        cv2.imwrite(str(folder / f"{seed}.png"), shapes.scene(2000 + seed, (240, 160))[0])
    return folder


def _export_tiny(model, scenes, path, **options):
    from tests.support import shapes

    assert detrt.export_onnx(model, path, labels=shapes.LABELS, check=scenes, **options).checked
    return path


@pytest.fixture(scope="session")
def tiny_onnx(request, scenes, made_once):
    """Where nothing can be exported, the same model as an earlier release exported it."""
    if not find_spec("onnxsim"):
        return made_once("tiny.onnx", lambda path: shutil.copy(Path(__file__).parent / "formats/v1/model.onnx", path))
    return made_once("tiny.onnx", lambda path: _export_tiny(request.getfixturevalue("tiny_model"), scenes, path))


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """The self-test's model, beside its folder `scenes`. It takes no training."""
    from detrt.doctor.selftest import write_samples

    return write_samples(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def tiny_batch_onnx(request, scenes, made_once):
    """A batch of four, on a square canvas that holds both orientations."""

    def export(path):
        _export_tiny(request.getfixturevalue("tiny_model"), scenes, path, size=(192, 192), batch=4)

    return made_once("batch.onnx", export)


@pytest.fixture(scope="session")
def detr_onnx(made_once):
    """The real DETR-R50 at a small size, in a batch of two."""

    def export(path):
        assert detrt.export_onnx("detr-resnet-50", path, size=(416, 416), short_side=256, batch=2).checked

    return made_once("detr.onnx", export)


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """A COCO file beside its 80 images. Its category ids are not the tiny model's class ids."""
    from tests.support import shapes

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
    from detrt.api.calibrate import calibrate

    path = tiny_onnx.with_suffix(".int8.onnx")
    calibrate(tiny_onnx, labelled.parent, path)
    return path


@pytest.fixture(scope="session")
def panoptic_model():
    from tests.support import panoptic

    return panoptic.seeded()


@pytest.fixture(scope="session")
def panoptic_onnx(panoptic_model, made_once):
    from tests.support import panoptic

    settings = {"segments": panoptic.QUERIES, "segment_threshold": panoptic.THRESHOLD, "stuff": panoptic.STUFF}

    def export(path):
        assert detrt.export_onnx(
            panoptic_model, path, size=panoptic.CANVAS, short_side=192, batch=2, **settings
        ).checked

    return made_once("panoptic.onnx", export)


@pytest.fixture(name="detrt")
def command(tmp_path):
    """Runs the real command in an empty folder. With `fails`, it must end in a message and no traceback."""
    from tests.support.commands import COMMAND  # late, since the GPU tests run where PyAV may be missing

    def run(*arguments, env=(), fails=False):
        env = os.environ | {"DISPLAY": "", "WAYLAND_DISPLAY": "", "CUDA_VISIBLE_DEVICES": ""} | dict(env)
        done = subprocess.run([*COMMAND, *map(str, arguments)], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == int(fails), done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def backend(monkeypatch):
    """Makes a TimedBackend the model of every Detector."""

    def install(**options):
        monkeypatch.setattr("detrt.api.models.backends.open_backend", lambda *_: TimedBackend(**options))
        return detrt.Detector("none.onnx", backend="cpu")

    monkeypatch.setattr(feeds, "FIRST_PAUSE", 0.05)
    monkeypatch.setattr(feeds, "LONGEST_PAUSE", 0.2)
    return install


@pytest.fixture
def machine(tmp_path_factory):
    def environment(tensorrt="11.4", **settings):
        settings["DETRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
        if settings.get("DETRT_CUDA") == "pycuda":
            bindings.require(find_spec("pycuda"), "pycuda is not installed; .ci/install-pycuda builds it")
        if tensorrt == "real":
            if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
                pytest.skip("TensorRT is not installed")
            return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"), **settings}
        if tensorrt in bindings.VERSIONS:
            bindings.require_bindings(tensorrt)
        return emulated_machine(tmp_path_factory.mktemp("machine"), tensorrt) | settings

    return environment
