"""Under TensorRT 10.3's FP16 flag, on layers named as its parser names them."""

from types import SimpleNamespace

import pytest

from detrt.engines.builder import prepare
from detrt.engines.fallbacks import FP32_TRANSFORMER, BuildSettings
from detrt.engines.library import STANDARD, Library
from detrt.engines.pinning import pin_outside_trunk
from detrt.graph import half
from detrt.graph.model import load_model
from tests.doubles import bindings
from tests.doubles.parser_layers import parse_layers


@pytest.fixture(params=["10.3"])
def trt(request):
    bindings.require_bindings(request.param)
    return bindings.real_bindings(request.param)


def pinned_layers(trt, path, **settings):
    model = prepare(load_model(path)[0], Library(STANDARD, trt, None), BuildSettings("fp16", **settings))
    layers = parse_layers(trt, model)
    pin_outside_trunk(
        trt, SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__), half.trunk_tensors(model)
    )
    assert {name for layer in layers for name in vars(layer)} <= set(dir(trt.ILayer))
    assert trt.ILayer.precision.fset
    return layers


def bias_layers(layers):
    return [layer for layer in layers if layer.name.startswith("(Unnamed") and layer.type.name == "ELEMENTWISE"]


@pytest.mark.parametrize(("family", "at_least"), [("detr", 90), ("faster_rcnn", 4)])
def test_the_bias_of_a_gemm_is_as_free_as_its_product(trt, detr_onnx, tiny_onnx, family, at_least):
    layers = pinned_layers(trt, detr_onnx if family == "detr" else tiny_onnx, plugins=True)
    assert len(bias_layers(layers)) >= at_least
    assert not any(layer.precision for layer in bias_layers(layers))
    assert any(layer.precision for layer in layers if layer.type.name == "ELEMENTWISE")  # the boxes' arithmetic


def test_an_fp32_transformer_leaves_only_the_convolutions_free(trt, detr_onnx):
    layers = pinned_layers(trt, detr_onnx, plugins=False, safeguards=(FP32_TRANSFORMER,))
    assert all(layer.precision for layer in layers if layer.type.name == "MATRIX_MULTIPLY")
    assert not any(layer.precision for layer in layers if layer.type.name == "CONVOLUTION")


@pytest.mark.parametrize("gathered", [1 << 25, 50_000], ids=["whole", "in a loop"])
def test_the_plugin_free_gather_is_free_and_its_coordinates_are_not(trt, tiny_onnx, monkeypatch, gathered):
    monkeypatch.setattr("detrt.engines.builder.MAX_GATHERED", gathered)
    layers = pinned_layers(trt, tiny_onnx, plugins=False)

    def pinned(prefix):
        return {bool(layer.precision) for layer in layers if layer.get_output(0).name.startswith(prefix)}

    assert pinned(("pyramid", "table", "gathered", "terms", "part", "pooled")) == {False}
    assert pinned(("x_clamped", "y_fraction", "exact_weights")) == {True}
