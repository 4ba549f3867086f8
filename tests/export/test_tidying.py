import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from detrt.export.tidying import tidy
from detrt.runtime.cpu.session import open_session

RANDOM = np.random.default_rng(0)
WEIGHTS = {"wide": (4, 4, 3, 3), "narrow": (4, 4, 1, 1), "bias": (4,), "other_bias": (4,)}
PLAIN = "group = 1, strides = [1, 1], dilations = [1, 1]"


def tidied(body, **numbers):
    """The operators that are left of a graph from x to y, whose result must stay the same."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) {{ {body} }}'
    )
    values = {name: RANDOM.normal(size=shape) for name, shape in WEIGHTS.items()} | numbers
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(each), name) for name, each in values.items())
    model = onnx.shape_inference.infer_shapes(model)
    inputs = {"x": np.float32(RANDOM.normal(size=(1, 4, 6, 6)))}
    (expected,) = open_session(model.SerializeToString()).run(None, inputs)
    model = tidy(model)
    assert open_session(model.SerializeToString()).run(None, inputs)[0] == pytest.approx(expected, abs=1e-4)
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("scale", [1.5, -0.7, 0.0])
def test_a_scaled_relu_becomes_a_clip(scale):
    body = "c = Conv(x, narrow, bias) r = Relu(c) m = Mul(scale, r) y = Add(m, shift)"
    assert tidied(body, scale=[scale], shift=[-0.3]) == ["Conv", "Clip"]


@pytest.mark.parametrize(("second_input", "convolutions"), [("x", 1), ("r", 2)])
def test_only_convolutions_of_one_tensor_are_merged(second_input, convolutions):
    body = f"""r = Relu(x)
        a = Conv<{PLAIN}, pads = [1, 1, 1, 1]>(x, wide, bias)
        b = Conv<{PLAIN}, pads = [0, 0, 0, 0]>({second_input}, narrow, other_bias)
        y = Add(a, b)"""
    assert tidied(body).count("Conv") == convolutions


def test_attentions_scale_moves_before_the_product():
    body = "q = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(q, x) y = Mul(s, scale)"
    assert tidied(body, scale=0.25) == ["Mul", "Transpose", "MatMul"]
