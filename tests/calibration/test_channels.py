import onnx.parser
import pytest

from detrt.calibration.channels import channel_groups
from detrt.calibration.network import Network
from detrt.tuning.bundles import resizable_groups


def network_of(body):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g (float[1, 2, 2, 2] x) => (float[1, 2, ?, ?] y)
        <float[2, 2, 1, 1] w = {{1, 2, 3, 4}}, float[2, 1, 1, 1] depthwise = {{1, 2}}> {{ {body} }}""")
    return Network(onnx.shape_inference.infer_shapes(model))


@pytest.mark.parametrize(
    ("between", "linear", "rearranged"),
    [
        ("b = Relu (a)", False, False),
        ("b = MaxPool <kernel_shape = [2, 2]> (a)", False, False),
        ("b = MaxPool <kernel_shape = [1, 1], strides = [2, 2]> (a)", True, False),
        ("b = Transpose <perm = [0, 1, 3, 2]> (a)", True, True),
    ],
)
def test_channels_pass_through_a_node_that_treats_them_alike(between, linear, rearranged):
    (group,) = channel_groups(network_of(f"a = Conv (x, w)  {between}  y = Conv (b, w)"))
    assert group.axes == {"a": 1, "b": 1}
    assert [layer.output for layer in group.layers] == ["a", "y"]
    assert (group.linear, group.rearranged) == (linear, rearranged)


@pytest.mark.parametrize(
    "rest",
    [
        "b = Sigmoid (a)  y = Conv (b, w)",
        "b = Add (a, x)  y = Conv (b, w)",
        "b = Transpose <perm = [0, 2, 1, 3]> (a)  y = Conv (b, w)",
        "b = Conv (a, w)  y = Add (a, b)",
    ],
)
def test_channels_that_anything_but_a_layer_depends_on_form_no_group(rest):
    assert channel_groups(network_of(f"a = Conv (x, w)  {rest}")) == []


def test_the_channels_of_a_grouped_convolution_can_be_scaled_but_not_removed():
    network = network_of("a = Conv (x, w)  b = Relu (a)  y = Conv <group = 2> (b, depthwise)")
    assert len(channel_groups(network)) == 1
    assert resizable_groups(network) == []
