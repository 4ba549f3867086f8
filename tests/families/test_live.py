"""A live model is exported as it really behaves, with whatever was patched, hooked or wrapped on it, or is refused."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torchvision.models.detection import FasterRCNN

from detrt import DetrtError, export_onnx
from detrt.families.loading import load_detector
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from tests.support import oracles, shapes
from tests.support.checkpoints import small_detr, trained_with

FRAMES = [shapes.scene(seed)[0] for seed in range(5000, 5003)]


class Wrapper(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, images):
        return self.call(self.inner, images)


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
    assert export_onnx(model, tmp_path / "a.onnx", size=(160, 128), check=scenes).confirmed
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
    assert not loaded.assumed


def test_a_wrapper_that_cannot_be_called_is_an_assumption_unless_it_has_no_forward(tiny_model):
    assert load_detector(Wrapper(tiny_model, lambda inner, batch: inner(batch.images))).assumed
    assert not load_detector(nn.ModuleDict({"model": tiny_model})).assumed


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
