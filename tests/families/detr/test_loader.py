"""Every way to hand over a DETR must give the outputs of the transformers model that it came from."""

import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from detrt import DetrtError
from detrt.core.canvas import ResizeRule
from detrt.families.loading import load_detector
from tests.support.checkpoints import LABELS, original_format, small_detr


@pytest.fixture(scope="module")
def dilated():
    return small_detr(dilation=True)


@torch.no_grad()
def assert_same_outputs(loaded, model):
    pixels, mask = torch.randn(1, 3, 96, 128), torch.zeros(1, 96, 128, dtype=torch.long)
    mask[:, :70, :90] = 1
    expected = model(pixel_values=pixels, pixel_mask=mask)
    logits, boxes = loaded.model.predict(pixels, torch.tensor([[90, 70]]))
    torch.testing.assert_close((logits, boxes), (expected.logits, expected.pred_boxes), atol=1e-4, rtol=1e-4)


def test_a_live_model(dilated):
    loaded = load_detector(torch.nn.DataParallel(dilated), detections=10)
    assert_same_outputs(loaded, dilated)
    assert (loaded.labels, loaded.model.config.detections) == (list(LABELS.values()), 10)
    assert set(loaded.assumed) == {
        "short_side",
        "long_side",
        "mean",
        "std",
        "normalise",
        "pixel_range",
        "channel_order",
        "box_format",
    }


@pytest.mark.parametrize("names", ["old", "new"])
def test_a_saved_folder(dilated, tmp_path, names):
    dilated.save_pretrained(tmp_path)
    transformers.DetrImageProcessor(size={"max_height": 480, "max_width": 480}).save_pretrained(tmp_path)
    if names == "new":
        safetensors.torch.save_file(dilated.state_dict(), tmp_path / "model.safetensors")
    else:  # with the configuration as transformers 4 wrote it
        config = json.loads((tmp_path / "config.json").read_text()) | {"backbone_config": None, "backbone": "resnet50"}
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert any("conv_encoder" in name for name in safetensors.torch.load_file(tmp_path / "model.safetensors")) == (
        names == "old"
    )
    loaded = load_detector(tmp_path)
    assert_same_outputs(loaded, dilated)
    assert (loaded.labels, loaded.resize) == (list(LABELS.values()), ResizeRule("detr", 480, 480))
    assert loaded.assumed == {"box_format": "cxcywh"}
    alone = load_detector(tmp_path / "model.safetensors")  # the configuration beside it is read
    assert_same_outputs(alone, dilated)
    assert (list(alone.labels), alone.resize, alone.assumed) == (loaded.labels, loaded.resize, loaded.assumed)
    (tmp_path / "other").mkdir()
    weights = (tmp_path / "model.safetensors").rename(tmp_path / "other/model.safetensors")
    for architecture in tmp_path, dilated:  # other weights may have other classes
        loaded = load_detector(architecture, weights)
        assert_same_outputs(loaded, dilated)
        assert loaded.labels == ["class_0", "class_1", "class_2"]


def test_a_processor_with_unequal_limits_gives_its_own_sizes(tmp_path):
    small_detr(backbone_config=transformers.ResNetConfig(depths=[1] * 4)).save_pretrained(tmp_path)
    for width, height in (640, 480), (480, 640):
        processor = transformers.DetrImageProcessor(size={"max_height": height, "max_width": width})
        processor.save_pretrained(tmp_path)
        loaded = load_detector(tmp_path)
        assert loaded.canvas_for(None) == (width, height)
        for frame in (400, 300), (300, 400), (800, 200):
            expected = processor(np.zeros((*frame[::-1], 3), np.uint8), return_tensors="pt").pixel_values.shape[:1:-1]
            for like in None, frame:
                assert loaded.resize.fitted(frame, loaded.canvas_for(like)) == expected


@pytest.fixture(scope="module")
def shallow():
    return small_detr(backbone_config=transformers.ResNetConfig(depths=[1] * 4))


def test_the_labels_box_format_and_settings_saved_as_text(shallow, tmp_path):
    settings = {"box_format": "coco", "dilation": "False", "pre_norm": "false", "nheads": "4"}
    torch.save({"state_dict": shallow.state_dict(), "hyper_parameters": settings}, tmp_path / "a.ckpt")
    loaded = load_detector(tmp_path / "a.ckpt")
    assert_same_outputs(loaded, shallow)
    assert (loaded.assumed["box_format"], "dilation" in loaded.assumed) == ("cxcywh", False)


def test_a_configuration_beside_a_pth_file_is_read(shallow, tmp_path, caplog):
    torch.save(shallow.state_dict(), path := tmp_path / "a.pth")
    (tmp_path / "config.json").write_text(json.dumps(shallow.config.to_dict() | {"img_size": 320}))
    loaded = load_detector(path)
    assert_same_outputs(loaded, shallow)
    assert (list(loaded.labels), loaded.resize.short_side) == (list(LABELS.values()), 320)
    (tmp_path / "model.safetensors").touch()
    assert load_detector(path).labels[0] == "class_0"
    assert "config.json is that of other weights" in caplog.text


def test_a_names_file_in_a_saved_folder(shallow, tmp_path):
    safetensors.torch.save_file(shallow.state_dict(), tmp_path / "model.safetensors")
    unnamed = {"id2label": {index: f"LABEL_{index}" for index in LABELS}, "label2id": None}
    (tmp_path / "config.json").write_text(json.dumps(shallow.config.to_dict() | unnamed))
    (tmp_path / "labels.txt").write_text("x\ny\nz\n")
    assert list(load_detector(tmp_path).labels) == ["x", "y", "z"]


def test_transformers_own_resnet_101_inside_lightning(tmp_path):
    model = small_detr(backbone_config=transformers.ResNetConfig(depths=[3, 4, 23, 3], out_features=["stage4"]))
    torch.save(
        {"state_dict": {f"model.{name}": value for name, value in model.state_dict().items()}}, tmp_path / "a.ckpt"
    )
    loaded = load_detector(tmp_path / "a.ckpt", heads=4)
    assert_same_outputs(loaded, model)
    assert loaded.assumed["dilation"] == "False"


def test_transformers_auxiliary_loss_changes_the_decoder_and_is_followed():
    model = small_detr(auxiliary_loss=True, backbone_config=transformers.ResNetConfig(depths=[1] * 4))
    assert_same_outputs(load_detector(model), model)


def test_the_original_repositorys_checkpoint(dilated, tmp_path):
    state, path = original_format(dilated), tmp_path / "checkpoint.pth"
    assert state["transformer.decoder.layers.2.multihead_attn.in_proj_weight"].shape == (192, 64)
    torch.save({"model": state, "args": argparse.Namespace(dilation=True, nheads=4, position_embedding="sine")}, path)
    assert_same_outputs(load_detector(path), dilated)
    torch.save({"model": state}, path)
    assert {"dilation": "False", "heads": "8"}.items() <= load_detector(path).assumed.items()
    assert_same_outputs(load_detector(path, dilation=True, heads=4), dilated)
    with pytest.raises(DetrtError, match="has 17 queries"):
        load_detector(path, detections=18)


def test_learned_positions_are_named_and_refused(tmp_path):
    config = transformers.DetrConfig(encoder_layers=1, decoder_layers=2, position_embedding_type="learned")
    relative = transformers.DetrForObjectDetection(config)
    torch.save(dict.fromkeys(relative.state_dict(), torch.zeros(1)), tmp_path / "a.pth")
    for given in relative, tmp_path / "a.pth":
        with pytest.raises(DetrtError, match=r"learned.*, which detrt does not support"):
            load_detector(given)
