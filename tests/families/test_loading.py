"""Checkpoints as people save them. Each must give the model that was saved, or a message that says why not."""

import argparse
import collections
import copy
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from detrt import DetrtError
from detrt.core.canvas import ResizeRule
from detrt.export.checkpoints import renamed
from detrt.export.saved import settings_in
from detrt.export.settings import Choices
from detrt.families import ModelOptions
from detrt.families.loading import load_detector
from tests.support import oracles, shapes, zoo

SMALL = "fasterrcnn_mobilenet_v3_large_320_fpn"


@pytest.fixture(scope="module")
def model():
    return zoo.torchvision_detector(SMALL, classes=5)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="model.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def assert_holds(loaded, model, tolerance=0.0):
    loaded = loaded.model.state_dict()
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(loaded[name], value, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": prefixed("module.", state), "epoch": 3, "args": argparse.Namespace(out=Path("runs"))},
        lambda state: {"model_state_dict": prefixed("_orig_mod.", state), "best": np.float64(0.5), "log": np.ones(3)},
        lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(1)}},
        lambda state: {"model": {"state_dict": renamed(state, {"^backbone": "backbone._orig_mod"})}},
        lambda state: {"model": state, "history": collections.defaultdict(list, loss=collections.deque([1.0]))},
        lambda state: {"net": state, "loss": torch.ones(1), "model": {"depth": 3}},
        lambda state: renamed(state, {r"(_blocks\.\d)\.0": r"\1", r"head\.conv\.0\.0": "head.conv"}),
    ],
    ids=["bare", "reference script", "compiled", "with a loss", "nested", "containers", "another key", "old names"],
)
def test_wrappers_and_prefixes(model, saved, wrap):
    assert_holds(load_detector(saved(wrap(model.state_dict()))), model)


def test_safetensors_half_precision_and_the_old_format(model, saved, tmp_path):
    state = model.state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    assert_holds(load_detector(tmp_path / "a.safetensors"), model)
    assert_holds(load_detector(saved({name: value.bfloat16() for name, value in state.items()})), model, 0.01)
    content = {"model": state, "args": argparse.Namespace(model=SMALL, out=Path("runs")), "loss": np.float64(0.7)}
    loaded = load_detector(saved(content, _use_new_zipfile_serialization=False))
    assert_holds(loaded, model)
    assert loaded.resize.short_side == 320


def test_lightnings_settings_are_used_and_flags_win(model, saved, monkeypatch):
    module = types.ModuleType("lightning_data")
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    settings = module.AttributeDict(min_size=[400, 480], max_size=700, box_nms_thresh=0.3, box_score_thresh=0.2)
    path = saved({"state_dict": prefixed("net.detector.", model.state_dict()), "hyper_parameters": settings}, "a.ckpt")
    monkeypatch.delitem(sys.modules, module.__name__)
    loaded = load_detector(path, score_threshold=0.1, eps=1e-3)
    assert (loaded.resize.short_side, loaded.resize.long_side) == (480, 700)
    assert (loaded.model.roi_heads.nms_thresh, loaded.score_threshold) == (0.3, 0.1)
    assert loaded.model.backbone.body["0"][1].eps == 1e-3
    assert not {"short_side", "long_side", "nms_iou", "score_threshold", "eps"} & set(loaded.assumed)


def test_what_the_weights_do_not_hold_is_listed_as_assumed(model, saved):
    loaded = load_detector(saved(model.state_dict()))
    assert loaded.labels == ["background", "class_1", "class_2", "class_3", "class_4"]
    assert {"short_side": "800", "eps": "1e-05", "aspect_ratios": "0.5,1,2"}.items() <= loaded.assumed.items()
    assert loaded.assumed["anchor_sizes"] == "/".join(["32,64,128,256,512"] * 3)
    assert set(load_detector(model).assumed) == {"normalise", "pixel_range", "channel_order"}


def test_anchors_with_no_standard_must_be_given_and_must_fit(saved):
    path = saved(zoo.classic_detector("mobilenet_v2").state_dict())
    with pytest.raises(DetrtError, match=r"no standard ones\. .* --anchor-sizes"):
        load_detector(path)
    with pytest.raises(DetrtError, match="do not give the 9 anchors per cell"):
        load_detector(path, anchor_sizes=[16, 32])
    assert load_detector(path, anchor_sizes=[16, 32, 64]).model.rpn.anchor_generator.sizes == ((16, 32, 64),)


def test_a_pickled_model_needs_the_flag_and_no_code_runs_without_it(model, saved, tmp_path):
    for content in model, {"model": model}:
        with pytest.raises(DetrtError, match="--allow-pickle"):
            load_detector(saved(content))
        assert_holds(load_detector(saved(content), allow_pickle=True), model)

    def payload(function, *args):
        return type("Payload", (), {"__reduce__": lambda self: (function, args)})()

    marker = tmp_path / "ran"
    with pytest.raises(DetrtError, match="could run code"):
        load_detector(saved({"model": model.state_dict(), "note": payload(os.mkdir, str(marker))}))
    assert_holds(load_detector(saved({"model": model.state_dict(), "note": payload(open, str(marker), "w")})), model)
    assert not marker.exists()


def test_damage_is_named(model, saved, tmp_path):
    state, name = model.state_dict(), "backbone.body.3.block.1.0.weight"
    (tmp_path / "cut.pth").write_bytes(saved(state).read_bytes()[:100_000])
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    for path, message in (
        (tmp_path / "cut.pth", r"cut\.pth is truncated"),
        (tmp_path / "page.pth", r"page\.pth is truncated or is not a checkpoint"),
        (tmp_path / "absent.pth", "does not exist"),
        (saved({key: value for key, value in state.items() if key != name}, "a.pth"), f"{name} is missing"),
        (saved(state | {"rpn.extra": torch.ones(1)}, "b.pth"), r"rpn\.extra is unexpected"),
        (saved(state | {name: state[name] * torch.nan}, "c.pth"), f"NaN or infinity in {name}"),
        (saved({"a": state, "b": state}, "d.pth"), "several models: a, b. Choose one with --weights-key"),
        (saved({"epoch": 3}, "f.pth"), "has the entries epoch, but no state dict"),
        (
            saved(torchvision.models.resnet18().state_dict(), "e.pth"),
            "none of the models that detrt exports: Faster R-CNN .torchvision's., DETR",
        ),
    ):
        with pytest.raises(DetrtError, match=message):
            load_detector(path)
    with pytest.raises(DetrtError, match="is a Faster R-CNN MobileNetV3-Large FPN, not a Faster R-CNN ResNet-50 FPN"):
        load_detector("fasterrcnn_resnet50_fpn", saved(state))
    with pytest.raises(DetrtError, match="backbone detrt cannot tell"):
        load_detector(saved(shapes.untrained().state_dict()))


def test_a_relative_is_named_and_refused(saved):
    relative = torchvision.models.get_model("fcos_resnet50_fpn", weights=None, weights_backbone=None)
    for given in relative, saved(dict.fromkeys(relative.state_dict(), torch.zeros(1))):
        with pytest.raises(DetrtError, match=r"FCOS.*, which detrt does not support"):
            load_detector(given)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"candidates": 4000}, "--candidates is 4000. Keep it between 1 and 3840, which is TensorRT's limit"),
        (
            {"mean": (124, 116, 104)},
            "--mean is 124,116,104. Give three .* between 0 and 1",
        ),
        ({"dilation": True}, "--dilation cannot be set on this model"),
        ({"anchor_sizes": [8]}, "--anchor-sizes cannot be set on this model"),
    ],
)
def test_a_setting_is_never_clamped_or_ignored(model, settings, message):
    with pytest.raises(DetrtError, match=message):
        load_detector(model, **settings)


def test_a_setting_that_was_saved_as_text_is_read_as_its_flag_is(model, saved):
    loaded = load_detector(saved({"model": model.state_dict(), "args": {"aspect_ratios": "1,2,3"}}))
    assert loaded.model.rpn.anchor_generator.aspect_ratios == ((1, 2, 3),) * 3


@pytest.mark.parametrize("setting", [{"image_mean": [123, 116, 103]}, {"anchor_sizes": "large"}, {"aspect_ratios": []}])
def test_a_saved_setting_is_held_to_its_flags_limits(model, saved, setting):
    with pytest.raises(DetrtError, match=f"The saved {next(iter(setting))} cannot be used, so give --"):
        load_detector(
            saved({"model": model.state_dict(), "hyper_parameters": {"args": types.SimpleNamespace(**setting)}})
        )


@pytest.mark.parametrize(
    ("wrap", "raw_key", "averaged_key"),
    [
        (lambda raw, ema: {"model": raw, "model_ema": prefixed("module.", ema)}, "model", "model_ema"),
        (lambda raw, ema: {"state_dict": prefixed("net.", raw) | prefixed("ema.module.", ema)}, "net", "ema"),
        (lambda raw, ema: {"state_dict": raw, "ema": {"module": ema, "updates": 3}}, "state_dict", "ema"),
        (lambda raw, ema: raw | prefixed("ema_model.", ema), "model", "ema_model"),
    ],
)
def test_averaged_weights_beside_raw_ones_are_named_and_chosen(saved, caplog, wrap, raw_key, averaged_key):
    raw, averaged = shapes.untrained(), shapes.untrained()
    path = saved(wrap(raw.state_dict(), averaged.state_dict()))
    assert_holds(load_detector("tests.support.shapes:untrained", path), averaged)
    assert caplog.text.count(f"several models: {raw_key}, {averaged_key}. Using {averaged_key}; weights_key") == 1
    assert_holds(load_detector("tests.support.shapes:untrained", path, weights_key=raw_key), raw)
    with pytest.raises(DetrtError, match="--weights-key is best, but"):
        load_detector("tests.support.shapes:untrained", path, weights_key="best")


FACTORY = "tests.support.shapes:untrained"


def like_ema_pytorch(raw, averaged):
    return prefixed("online_model.", raw.state_dict()) | prefixed("ema_model.", averaged.state_dict())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda raw, ema: {"model": raw.state_dict(), "ema": ema},
        lambda raw, ema: {"model": raw, "ema": ema.state_dict(), "loss": torch.nn.Linear(1, 1)},
        lambda raw, ema: {"model": raw.state_dict(), "ema": types.SimpleNamespace(ema=ema, decay=0.9)},
        lambda raw, ema: {"model": raw.state_dict(), "ema": like_ema_pytorch(raw, ema)},
        lambda raw, ema: {"model": raw, "ema": like_ema_pytorch(raw, ema)},
    ],
    ids=["module", "table", "object", "ema-pytorch", "ema-pytorch beside a module"],
)
def test_averaged_weights_are_chosen_among_modules_and_tables_alike(saved, caplog, wrap):
    raw, averaged = shapes.untrained(), shapes.untrained()
    path = saved(wrap(raw, averaged))
    assert_holds(load_detector(FACTORY, path, allow_pickle=True), averaged)
    assert "several models: model, ema" in caplog.text
    assert_holds(load_detector(FACTORY, path, allow_pickle=True, weights_key="ema"), averaged)
    assert_holds(load_detector(FACTORY, path, allow_pickle=True, weights_key="model"), raw)


def test_averaged_weights_that_cannot_be_read_are_not_passed_over_in_silence(saved, caplog):
    raw = shapes.untrained()
    with pytest.raises(DetrtError, match="--allow-pickle"):
        load_detector(FACTORY, saved({"model": raw.state_dict(), "ema": raw}))
    shadow = {"decay": 0.99, "shadow_params": [each.data + 1 for each in raw.parameters()]}
    assert_holds(load_detector(FACTORY, saved({"model": raw.state_dict(), "ema": shadow})), raw)
    assert "averaged weights in ema.shadow_params, but as a list with no names" in caplog.text


@pytest.mark.parametrize(
    ("configuration", "sides", "is_assumed"),
    [
        ({"filter": {"min_size": 32}, "img_size": 640}, (640, 1066), True),
        ({"filter": {"min_size": 64, "max_size": 96}}, (64, 107), True),
        ({"eval": {"min_size": 32}, "model": {"min_size": 480, "max_size": 700}}, (480, 700), False),
        ({"min_size": 480, "max_size": 600, "min_size_test": 640, "max_size_test": 900}, (640, 900), False),
        ({"min_size": "480", "max_size": "None"}, (480, 1333), False),
    ],
)
def test_which_saved_size_is_the_frames(configuration, sides, is_assumed):
    choices = Choices(ModelOptions())
    choices.learn(settings_in({"config": configuration}, ()))
    rule = choices.resize(ResizeRule("torchvision"), certain=False)
    assert ((rule.short_side, rule.long_side), "short_side" in choices.assumed) == (sides, is_assumed)


def test_saved_settings_that_a_factorys_model_lacks_are_named(saved, caplog):
    model = shapes.untrained()
    same = {"min_size": model.transform.min_size, "image_std": model.transform.image_std}
    load_detector(FACTORY, saved({"model": model.state_dict(), "config": same}))
    assert not caplog.text
    load_detector(FACTORY, saved({"model": model.state_dict(), "config": {"min_size": 320, "image_mean": [0.5] * 3}}))
    assert "saved with min_size 320, image_mean 0.5,0.5,0.5, but the model" in caplog.text


NAMES = ["ant", "bee", "猫", "dog"]


def like_omegaconf(value, module):
    """OmegaConf pickles a container's items under `_content`, and a value under `_val`, each with its parent."""
    node = module.Node()
    if isinstance(value, dict):
        node._content = {key: like_omegaconf(item, module) for key, item in value.items()}
        for child in node._content.values():
            child._parent = node
    elif isinstance(value, list):
        node._content = [like_omegaconf(item, module) for item in value]
    else:
        node._val = value
    return node


@pytest.mark.parametrize(
    "more",
    [
        {"data": {"CLASSES": ["__background__", *NAMES], "NC": 5}},
        {"meta": {"classes": tuple(NAMES)}},
        {"label_dict": {name: index for index, name in enumerate(NAMES, 1)}},
        {"labels": ["train", "val"], "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES, 1)]},
        {"args": argparse.Namespace(class_names=NAMES)},
        {"label2id": {name: str(index) for index, name in enumerate(NAMES, 1)}},
        {"label_map": {name: str(index) for index, name in enumerate(NAMES, 1)}},
    ],
)
def test_names_inside_the_file(model, saved, more):
    assert list(load_detector(saved({"model": model.state_dict(), **more})).labels[1:]) == NAMES


def test_names_and_sizes_in_settings_saved_as_objects(model, saved, monkeypatch):
    module = types.ModuleType("configuration")
    module.Node = type("Node", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    settings = {"data": {"classes": NAMES}, "train": {"min_size": 300}, "test": {"min_size": 480, "max_size": 700}}
    path = saved({"state_dict": model.state_dict(), "hyper_parameters": {"cfg": like_omegaconf(settings, module)}})
    monkeypatch.delitem(sys.modules, module.__name__)
    loaded = load_detector(path)
    assert (list(loaded.labels[1:]), loaded.resize.short_side, loaded.resize.long_side) == (NAMES, 480, 700)
    assert "short_side" not in loaded.assumed


def test_names_and_sizes_beside_the_file(model, tmp_path):
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    (tmp_path / "classes.txt").write_text("\n".join(reversed(NAMES)), encoding="utf-8")
    assert list(load_detector(path).labels[1:]) == NAMES[::-1]
    (tmp_path / "config.json").write_text(json.dumps({"class_names": NAMES, "image_size": 512}))
    loaded = load_detector(path)
    assert (list(loaded.labels[1:]), loaded.resize.short_side) == (NAMES, 512)
    assert loaded.assumed["short_side"] == "512"  # the model may have scaled the loader's frames again


@pytest.mark.parametrize(("children", "channels"), [(8, 512), (7, 256)])
def test_a_resnet_in_a_sequential_loads_given_its_anchors(saved, children, channels):
    backbone = torch.nn.Sequential(*list(torchvision.models.resnet18().children())[:children])
    backbone.out_channels = channels
    original = FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(((32, 64),), ((0.5, 1.0, 2.0),)),
        box_head=TwoMLPHead(channels * 49, 8),
        box_predictor=FastRCNNPredictor(8, 2),
    ).eval()
    path = saved(original.state_dict())
    with pytest.raises(DetrtError, match="--anchor-sizes"):
        load_detector(path)
    pixels = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(load_detector(path, anchor_sizes=[32, 64]).model.backbone(pixels), backbone(pixels))


@pytest.mark.parametrize("count", ["num_classes", "num_classes + 1", "91"])
def test_a_factorys_number_of_classes_comes_from_the_weights(saved, tmp_path, count):
    (tmp_path / "mine.py").write_text(
        "from tests.support import shapes\n"
        "def build(num_classes):\n"
        "    model = shapes.untrained()\n"
        f"    model.roi_heads.box_predictor = shapes.FastRCNNPredictor(64, {count})\n"
        "    return model\n"
    )
    trained = shapes.untrained()
    assert_holds(load_detector(f"{tmp_path}/mine.py:build", saved(trained.state_dict())), trained)
    with pytest.raises(DetrtError, match=r"needs num_classes, .* Add --weights"):
        load_detector(f"{tmp_path}/mine.py:build")


def test_a_whole_model_from_an_earlier_torchvision(tiny_model, saved):
    old = copy.deepcopy(tiny_model)
    del old.transform.fixed_size, old.transform.size_divisible, old.transform._skip_resize, old.rpn.score_thresh
    old.rpn.anchor_generator.cell_anchors = None
    frame = shapes.scene(1)[0]
    found = load_detector(saved(old), allow_pickle=True).reference(frame, (160, 128), (160, 128))
    oracles.assert_same_detections([oracles.torchvision_detections(tiny_model, frame)], [found], 30)
