"""Models that were trained on other pixels than the standard ones: the flags, and the search that finds them."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
import torch

from detrt import DetrtError, export_onnx, finetune
from detrt.api.models.origin import Origin
from detrt.core.files import SAMPLE_PHOTO
from detrt.datasets.coco import Dataset
from detrt.export.preprocessing import find_preprocessing, reloaded
from detrt.families.loading import load_detector
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image
from tests.support import oracles, shapes
from tests.support.checkpoints import trained_with
from tests.support.preprocessing import search, write_coco


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"), [shapes.scene(8000 + seed) for seed in range(12)])


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"normalise": "twice"},
        {"normalise": "none"},
        {"pixel_range": 255},
        {"channel_order": "bgr"},
        {"normalise": "none", "pixel_range": 255, "channel_order": "bgr"},
    ],
    ids=str,
)
def test_the_preprocessing_is_found(tiny_model, data, flags):
    assert search(trained_with(tiny_model, **flags), data) == flags


def test_a_flag_stands_and_an_ap_near_zero_fails(tiny_model, data, tmp_path):
    assert search(trained_with(tiny_model, normalise="none"), data, normalise="once") == {}
    model = trained_with(tiny_model, pixel_range=255)
    with pytest.raises(DetrtError, match="finds next to nothing"):
        export_onnx(model, tmp_path / "a.onnx", data=data, normalise="once", pixel_range=1)
    assert not list(tmp_path.iterdir())


def test_stretching_is_found(tiny_model, tmp_path):
    examples = []
    for seed in range(10):  # the shapes have their learnt proportions only in a square
        image, xyxy, classes = shapes.scene(8100 + seed, (128, 128))
        examples.append((cv2.resize(image, (1280, 128)), xyxy * [10, 1, 10, 1], classes))
    data = write_coco(tmp_path, examples)
    assert search(tiny_model, data) == {"stretch": (128, 128)}
    with pytest.raises(DetrtError, match="finds next to nothing"):
        search(tiny_model, data, stretch=False)


def test_an_assumed_size_is_searched(tiny_model, data):
    def load(short_side=1024, **flags):
        loaded = load_detector(tiny_model, **flags if "stretch" in flags else flags | {"short_side": short_side})
        loaded.open_settings = frozenset(["short_side"])
        return loaded

    assert find_preprocessing(load(), load, {}, Dataset.load(data), {1: 1, 2: 2, 3: 3}, None) == {"short_side": 160}


def test_the_better_of_two_models_in_a_file_is_found(tiny_model, data, tmp_path):
    torch.save({"model": tiny_model.state_dict(), "ema": shapes.untrained().state_dict()}, tmp_path / "a.pth")
    assert search("tests.support.shapes:untrained", data, tmp_path / "a.pth") == {"weights_key": "model"}


def test_what_is_found_is_in_the_graph(tiny_model, data, tmp_path, caplog):
    model = trained_with(tiny_model, normalise="twice", channel_order="bgr")
    manifest = export_onnx(model, tmp_path / "a.onnx", size=(160, 128), data=data)
    assert 'Using normalise="twice" channel_order="bgr", which raises the AP' in caplog.text
    assert manifest.confirmed
    assert manifest.assumed == {"normalise": "twice", "pixel_range": "1", "channel_order": "bgr"}
    assert manifest.accuracy["ap50"] > 70

    frames = [shapes.scene(seed)[0] for seed in range(3)]
    model.register_forward_pre_hook(lambda _, inputs: ([model.transform.normalize(inputs[0][0].flip(0))],))
    expected = [oracles.torchvision_detections(model, frame) for frame in frames]
    oracles.assert_same_detections(expected, detect_each(CpuBackend(tmp_path / "a.onnx"), frames), 30, at_least=8)


def test_data_does_not_confirm_a_call_that_could_not_be_read(tiny_model):
    loaded = load_detector(tiny_model)
    loaded.assumed["Wrapper.forward"] = "adds nothing"
    better = reloaded(loaded, partial(load_detector, tiny_model), {}, {"channel_order": "bgr"})
    manifest = replace(better.manifest((160, 128), 1, 30), checked=True, accuracy={"ap": 60.0})
    assert not manifest.confirmed
    assert replace(manifest, assumed={"channel_order": "bgr"}).confirmed


def test_portrait_data_gets_a_portrait_canvas(tiny_model, tmp_path):
    data = write_coco(tmp_path, [shapes.scene(8200 + seed, (128, 180)) for seed in range(4)])
    assert export_onnx(tiny_model, tmp_path / "a.onnx", data=data, stretch=False).canvas == (128, 192)


def test_tunings_variants_keep_what_was_found(tiny_model, data, tmp_path):
    model, dataset = trained_with(tiny_model, channel_order="bgr"), Dataset.load(data)
    origin = Origin(model, {"size": (160, 128)}, tmp_path, list(dataset.images.values())[:2], data, dataset)
    assert origin.found == {"channel_order": "bgr"}
    frame = shapes.scene(1)[0]
    found = detect_each(CpuBackend(origin.trace({"proposals": 150})), [frame])
    oracles.assert_same_detections(detect_each(CpuBackend(origin.path), [frame]), found, 30, at_least=3)


def test_fine_tuning_keeps_the_preprocessing(tiny_model, data, tmp_path):
    flags = {"pixel_range": 255, "channel_order": "bgr"}
    model, path = trained_with(tiny_model, **flags), tmp_path / "a.pth"
    history = finetune(
        model, data, path, val=data, epochs=1, lr=1e-9, stretch=(160, 128), pixel_range=255
    )  # and finds BGR
    assert history[0]["ap50"] > 70
    frame = shapes.scene(1)[0]
    before, after = load_detector(model, **flags), load_detector("tests.support.shapes:untrained", path)
    assert (after.resize.stretch, after.open_settings) == ((160, 128), frozenset())
    expected, found = (loaded.reference(frame, (160, 128), (160, 128)) for loaded in (before, after))
    oracles.assert_same_detections([expected], [found], 30, at_least=3)
    with pytest.raises(DetrtError, match="--channel-order, --pixel-range cannot be set"):  # they would apply twice
        load_detector("tests.support.shapes:untrained", path, **flags)


def test_detr_boxes_from_the_corner_are_found_exported_and_fine_tuned(tmp_path):
    """The labels are the published model's own numbers, read as left, top, width and height."""
    given = {"short_side": 128, "stretch": False, "normalise": "once", "pixel_range": 1, "channel_order": "rgb"}
    published, photo = load_detector("detr-resnet-50", **given), read_image(SAMPLE_PHOTO)
    assert not published.open_settings
    examples = []
    for left in 0, 20, 40:
        frame = cv2.resize(photo[:, left : left + 470], (128, 128), interpolation=cv2.INTER_AREA)
        with torch.no_grad():
            logits, boxes = published.model.predict(
                published.pixels(frame, (128, 128), (128, 128)), torch.tensor([[128] * 2])
            )
        numbers = 128 * boxes[0, logits[0].softmax(-1)[:, 1].argmax()].numpy()
        xyxy = np.concatenate([numbers[:2], numbers[:2] + numbers[2:]]).clip(0, 128)
        examples.append((frame, xyxy[None], np.array([1])))
    data = write_coco(tmp_path, examples)
    torch.save(published.model.state_dict(), path := tmp_path / "a.pth")

    manifest = export_onnx(path, tmp_path / "a.onnx", size=(128, 128), data=data, dilation=False, **given)
    assert (manifest.assumed["box_format"], manifest.accuracy["ap"] > 90) == ("xywh", True)
    options = {"val": data, "epochs": 1, "freeze_backbone": True, "box_format": "xywh", "short_side": 128}
    assert finetune(path, data, tmp_path / "b.pth", **options)[0]["ap50"] > 90
    assert load_detector(tmp_path / "b.pth").model.config.box_format == "xywh"
