"""A live model is exported as it really behaves, with whatever was patched, hooked or wrapped on it, or is refused."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torchvision.models.detection import FasterRCNN

from detrt import DetrtError, export_onnx
from detrt.families.loading import load_detector
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from tests.support import oracles, shapes
from tests.support.checkpoints import Wrapper, small_detr, trained_with

FRAMES = [shapes.scene(seed)[0] for seed in range(5000, 5003)]
LOADER_STEPS = {"normalise": "once", "pixel_range": "1", "channel_order": "rgb"}


def patched_normalize(model):
    model = trained_with(model, normalise="none")
    model.transform.normalize = lambda image: image
    return model


def hooked_to_bgr(model):
    model = trained_with(model, channel_order="bgr")
    model.register_forward_pre_hook(lambda _, inputs: ([image.flip(0) for image in inputs[0]],))
    return model


def patched_forward(model):
    model = trained_with(model, pixel_range=255)
    forward = model.forward
    model.forward = lambda images: forward([255 * image for image in images])
    return model


def wrapped(model):
    model = trained_with(model, normalise="twice")
    return Wrapper(model, lambda inner, images: inner([inner.transform.normalize(image) for image in images])).eval()


@pytest.mark.parametrize("change", [patched_normalize, hooked_to_bgr, patched_forward, wrapped])
def test_a_models_own_colours_are_reproduced(tiny_model, change):
    model = change(tiny_model)
    expected = [oracles.torchvision_detections(model, frame) for frame in FRAMES]
    loaded = load_detector(model.train())
    loaded.own_call.require_same_result(FRAMES)
    found = [loaded.reference(frame, (160, 128), (160, 128)) for frame in FRAMES]
    oracles.assert_same_detections(expected, found, 30, at_least=8)
    assert all(part.training for part in model.modules())


def test_the_file_gives_the_result_of_a_real_call(tiny_model, scenes, tmp_path):
    model = hooked_to_bgr(tiny_model)
    model.transform.normalize = lambda image: (image - 0.45) / 0.22
    manifest = export_onnx(model, tmp_path / "a.onnx", size=(160, 128), check=scenes)
    assert (manifest.checked, manifest.confirmed) == (True, False)  # its data loader's steps are a guess
    expected = [oracles.torchvision_detections(model, frame) for frame in FRAMES]
    oracles.assert_same_detections(expected, detect_each(CpuBackend(tmp_path / "a.onnx"), FRAMES), 30, at_least=8)


def test_a_normalisation_for_bytes_is_given_bytes(tiny_model):
    model = copy.deepcopy(tiny_model)
    model.transform.image_mean = [255 * value for value in tiny_model.transform.image_mean]
    model.transform.image_std = [255 * value for value in tiny_model.transform.image_std]
    assert load_detector(model).std == pytest.approx(tiny_model.transform.image_std)


@pytest.mark.parametrize(
    "call",
    [
        lambda inner, images: inner([image**2 for image in images]),
        lambda inner, images: inner([1 - image for image in images]),
        lambda inner, images: inner([image.flip(2) for image in images]),
        lambda inner, images: inner([image[:, :, :90] for image in images]),
        lambda inner, images: inner([(image - image.mean()) / image.std() for image in images]),
        lambda inner, images: [found | {"labels": found["labels"] - 1} for found in inner(images)],
        lambda inner, images: [{key: value[:1] for key, value in found.items()} for found in inner(images)],
    ],
    ids=["gamma", "negative", "mirror", "crop", "standardised", "other ids", "best only"],
)
def test_steps_that_cannot_be_reproduced_are_refused(tiny_model, scenes, tmp_path, call):
    with pytest.raises(DetrtError, match="The Wrapper has steps of its own"):
        export_onnx(Wrapper(tiny_model, call), tmp_path / "a.onnx", check=scenes)
    assert not list(tmp_path.iterdir())


def test_a_subclass_may_override_forward_if_inference_is_unchanged(tiny_model):
    model = copy.deepcopy(tiny_model)
    model.__class__ = type("Mine", (FasterRCNN,), {"forward": lambda self, x, targets: FasterRCNN.forward(self, x)})
    loaded = load_detector(model)
    loaded.own_call.require_same_result(FRAMES)
    assert loaded.assumed == LOADER_STEPS


def test_a_wrapper_that_cannot_be_called_is_an_assumption_unless_it_has_no_forward(tiny_model):
    assert "Wrapper.forward" in load_detector(Wrapper(tiny_model, lambda inner, batch: inner(batch.images))).assumed
    assert load_detector(nn.ModuleDict({"model": tiny_model})).assumed == LOADER_STEPS


def test_a_transform_with_no_size_and_torchscript_get_clear_errors():
    model = shapes.untrained().eval()
    model.scripted = torch.jit.ScriptModule()  # PyTorch 2.16 has no function left that scripts a model
    with pytest.raises(DetrtError, match="is TorchScript"):
        load_detector(model)
    del model.scripted
    model.transform.min_size, model.transform.max_size = (0,), 0
    with pytest.raises(DetrtError, match="has min_size 0"):
        load_detector(model)
    model.transform.fixed_size = (160, 96)
    assert load_detector(model).canvas_for(None) == (160, 96)


def test_a_wrapper_around_detr_is_called(tmp_path):
    model = small_detr(backbone_config=transformers.ResNetConfig(depths=[1] * 4))
    model.model.input_projection.weight.data *= 10  # so that the frame shows in the result
    assert "Wrapper.forward" not in load_detector(Wrapper(model, lambda inner, pixels: inner(pixels))).assumed
    torch.save(model.state_dict(), tmp_path / "a.pth")
    for weights in None, tmp_path / "a.pth":
        with pytest.raises(DetrtError, match="The Wrapper has steps of its own"):
            load_detector(Wrapper(model, lambda inner, pixels: inner((pixels - 0.45) / 0.22)), weights)


def tiny_detr():
    return small_detr(backbone_config=transformers.ResNetConfig(depths=[1] * 4))


def last_layer(model):
    return model.roi_heads.box_predictor.cls_score if isinstance(model, FasterRCNN) else model.class_labels_classifier


def test_the_data_loaders_steps_are_assumed_unless_given(tiny_model, tmp_path):
    torch.save(tiny_model, tmp_path / "whole.pth")
    torch.save(tiny_model.state_dict(), tmp_path / "a.pth")
    assert load_detector(tmp_path / "whole.pth", allow_pickle=True).assumed == LOADER_STEPS
    assert load_detector("tests.support.shapes:untrained", tmp_path / "a.pth").assumed == LOADER_STEPS
    assert not load_detector(tiny_model, normalise="once", pixel_range=1, channel_order="rgb").assumed
    assert LOADER_STEPS.items() <= load_detector(tiny_detr()).assumed.items()


def test_a_wrapper_that_reverses_the_channels_may_take_opencvs_frames(tiny_model, caplog):
    model = Wrapper(tiny_model, lambda inner, images: inner([image.flip(0) / 255 for image in images]))
    expected = [oracles.torchvision_detections(tiny_model, frame) for frame in FRAMES]
    loaded = load_detector(model, channel_order="bgr")
    assert not caplog.text
    found = [loaded.reference(frame, (160, 128), (160, 128)) for frame in FRAMES]
    oracles.assert_same_detections(expected, found, 30, at_least=8)
    load_detector(model)
    assert "If it takes OpenCV's frames" in caplog.text


@pytest.mark.parametrize("make", [shapes.untrained, tiny_detr])
def test_of_two_detectors_in_a_wrapper_the_averaged_one_is_chosen(make, caplog):
    model = Wrapper(make(), lambda inner, images: inner(images))
    model.ema = copy.deepcopy(model.inner)
    last_layer(model.ema).bias.data[0] += 1
    averaged = load_detector(model)
    assert "several models: inner, ema. Using ema" in caplog.text
    assert torch.equal(last_layer(averaged.model).bias, last_layer(model.ema).bias)
    assert "Wrapper.forward" in averaged.assumed  # which calls the other
    raw = load_detector(model, weights_key="inner")
    assert torch.equal(last_layer(raw.model).bias, last_layer(model.inner).bias)
    assert "Wrapper.forward" not in raw.assumed


@pytest.mark.parametrize("make", [shapes.untrained, tiny_detr])
def test_a_pruned_model_loads_with_its_masks_and_stays_as_it_was(make, tmp_path):
    model = make()
    layer = prune.l1_unstructured(last_layer(model), "weight", 0.5)
    torch.save(model.state_dict(), tmp_path / "a.pth")
    for weights in tmp_path / "a.pth", None:
        assert torch.equal(last_layer(load_detector(model, weights).model).weight, layer.weight)
    assert prune.is_pruned(model)
