"""What TensorRT 10.3's ONNX parser takes, which is JetPack 6's. The facts are from onnx-tensorrt's 10.3-GA branch."""

from onnx import TensorProto

from detrt.graph.index import GraphIndex
from detrt.graph.model import attributes

_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
_NUMBERS = _FLOATS | {TensorProto.INT32, TensorProto.INT64}
_ANY = _NUMBERS | {TensorProto.BOOL}
_OPERATORS = [  # by the types of their first input
    (_FLOATS, "AveragePool Conv Cos CumSum Erf Exp Gemm GridSample InstanceNormalization LayerNormalization Log"),
    (_FLOATS, "MatMul MaxPool Pow PRelu QuantizeLinear Reciprocal Resize Sigmoid Sin Softmax Sqrt Tanh"),
    (_NUMBERS, "Add ArgMax Clip Div Equal Greater Less Mul Neg Pad ReduceMax ReduceMean ReduceSum Relu Sub TopK"),
    (_NUMBERS, "GatherND ReduceMin ScatterND"),
    (_ANY, "Concat Expand Gather GatherElements Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where"),
    (_ANY | {TensorProto.UINT8}, "Cast"),
    ({TensorProto.BOOL}, "And Not Or"),
    ({TensorProto.INT8}, "DequantizeLinear"),
]
_TYPES = {op_type: types for types, names in _OPERATORS for op_type in names.split()}
_CONSTANT_SECOND_INPUT = {"CumSum", "ReduceMax", "ReduceMean", "ReduceSum", "Squeeze", "TopK", "Unsqueeze"}
_SETTINGS = {
    "AveragePool": {"dilations": [[1, 1]]},
    "GridSample": {"mode": [b"bilinear", b"nearest"]},
    "MaxPool": {"dilations": [[1, 1]]},
    "Resize": {"mode": [b"nearest", b"linear"], "antialias": [0], "keep_aspect_ratio_policy": [b"stretch"]},
    "ScatterND": {"reduction": [b"none"]},
    "TopK": {"sorted": [1]},
}
_MAX_TOP_K = 3840


def faults(model):
    index = GraphIndex(model.graph)
    found = set()
    for node in model.graph.node:
        kind, shape = index.types[node.input[0]]
        settings = attributes(node)
        rules = {
            f"of {TensorProto.DataType.Name(kind)}": kind in _TYPES.get(node.op_type, ()),
            "with a computed setting": node.op_type not in _CONSTANT_SECOND_INPUT
            or all(name in index.constants for name in node.input[1:2]),
            f"with {settings}": all(
                settings.get(name, allowed[0]) in allowed for name, allowed in _SETTINGS.get(node.op_type, {}).items()
            ),
            "of another rank than 4": node.op_type != "GridSample" or len(shape) == 4,
            "of too many": node.op_type != "TopK" or index.value(node.input[1]).item() <= _MAX_TOP_K,
            "with more outputs": node.op_type not in ("LayerNormalization", "MaxPool") or len(node.output) == 1,
        }
        found |= {f"{node.op_type} {rule}" for rule, holds in rules.items() if not holds}
    return found
