"""Takes a plugin through its life as TensorRT does, and runs a rewritten graph around it."""

import ctypes
import gc
import itertools
import os
import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper

from detrt.core.operators import DOMAIN
from detrt.cuda.launchers import ALIGNMENT
from detrt.cuda.on_arrays import in_layout
from detrt.graph.model import attributes, tensor_types
from detrt.runtime.cpu.session import open_session

_TYPES = {"FLOAT": np.float32, "HALF": np.float16, "INT32": np.int32}


def dirty(shape, dtype=np.uint8):
    """Aligned memory of exactly this size, full of NaN and -1, followed by a guard that `intact` checks."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.full(size + 2 * ALIGNMENT, 0xFF, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def intact(array):
    return (array.base[array.ctypes.data - array.base.ctypes.data + array.nbytes :] == 0xFF).all()


def _types(types, names):
    return [(np.dtype(helper.tensor_dtype_to_np_dtype(types[name][0])), types[name][1]) for name in names]


def owned(plugin):
    """TensorRT takes over the reference to each plugin that it is handed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))
    return plugin


def create(trt, registry, key, values, phase):
    """Through the C++ side of the creator, with fields that are gone right afterwards."""
    kinds = {"i": trt.PluginFieldType.INT32, "f": trt.PluginFieldType.FLOAT32}
    names, arrays = list(values), [array.copy() for array in values.values()]
    fields = [trt.PluginField(n, array, kinds[array.dtype.kind]) for n, array in zip(names, arrays, strict=True)]
    vector = trt.PluginFieldCollection(fields)
    plugin = trt.IPluginCreatorV3One.create_plugin(registry[key], "layer", trt.PluginFieldCollection_(vector), phase)
    for array in arrays:
        array.fill(-7)
    if plugin is None:
        raise ValueError(f"could not create the plugin {key[0]}")
    assert (plugin.plugin_name, plugin.plugin_version, plugin.plugin_namespace) == key
    assert all(
        plugin.get_capability_interface(kind) is plugin for kind in trt.PluginCapabilityType.__members__.values()
    )
    return plugin


def describe(trt, tensors):
    """(dtype, shape, layout) triples as real descriptors."""
    descs = []
    for dtype, shape, layout in tensors:
        desc = trt.DynamicPluginTensorDesc()
        desc.desc.dims = desc.min = desc.opt = desc.max = trt.Dims(shape)
        desc.desc.type = next(getattr(trt.DataType, name) for name, kind in _TYPES.items() if kind == dtype)
        desc.desc.format = getattr(trt.TensorFormat, layout)
        descs.append(desc)
    return descs


@dataclass
class PluginLayer:
    """What a plan keeps of a plugin."""

    key: tuple
    fields: dict
    inputs: list  # (dtype, shape, layout)
    outputs: list
    workspace: int

    @classmethod
    def build(cls, trt, registry, node, types, layouts=("HWC8", "HWC", "LINEAR")):
        """The parser's and the builder's part. Each tensor gets the first of `layouts` that is accepted."""
        given = attributes(node)
        key = node.op_type, given["plugin_version"].decode(), given["plugin_namespace"].decode()
        if key not in registry:
            raise ValueError(f"plugin not found: {key}")
        # The parser passes on just the attributes that the creator lists.
        values = {
            field.name: np.array(given[field.name], ndmin=1)
            for field in registry[key].field_names
            if field.name in given
        }
        values = {
            name: value.astype(np.int32 if value.dtype.kind == "i" else np.float32) for name, value in values.items()
        }
        plugin = owned(create(trt, registry, key, values, trt.TensorRTPhase.BUILD).clone())
        gc.collect()

        count = len(node.input)
        tensors = [(*kind, "LINEAR") for kind in _types(types, [*node.input, *node.output])]
        descs = describe(trt, tensors)
        assert plugin.num_outputs == len(node.output)
        assert plugin.get_output_data_types([d.desc.type for d in descs[:count]]) == [
            d.desc.type for d in descs[count:]
        ]
        shapes = plugin.get_output_shapes([t[1] for t in tensors[:count]], [], SimpleNamespace(constant=int))
        assert shapes == [t[1] for t in tensors[count:]]
        for position, (dtype, shape, _) in enumerate(tensors):
            for layout in layouts:
                tensors[position] = dtype, shape, layout
                if plugin.supports_format_combination(position, describe(trt, tensors), count):
                    break
            else:
                raise ValueError(f"{key[0]} accepts no format for tensor {position}")
        descs = describe(trt, tensors)
        plugin.configure_plugin(descs[:count], descs[count:])
        workspace = plugin.get_workspace_size(descs[:count], descs[count:])
        stored = plugin.get_fields_to_serialize()
        assert isinstance(stored, trt.PluginFieldCollection_)
        gc.collect()
        return cls(key, {field.name: field.data for field in stored}, tensors[:count], tensors[count:], workspace)

    def load(self, trt, registry):
        """The runtime's part: returns a function of addresses and a stream."""
        plugin = create(trt, registry, self.key, self.fields, trt.TensorRTPhase.RUNTIME)
        attached = owned(plugin.attach_to_context(None))
        assert attached is not plugin  # TensorRT owns and deletes both
        inputs, outputs = ([d.desc for d in describe(trt, side)] for side in (self.inputs, self.outputs))
        attached.set_tactic(0)
        attached.on_shape_change(inputs, outputs)
        return lambda *arguments: attached.enqueue(inputs, outputs, *arguments)


def on_stream(libcuda, function):
    """Makes `function` stream-ordered work. Keep the result for as long as a graph may replay it."""

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def callback(_):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os.abort()

    def enqueue(stream):
        status = libcuda.cuLaunchHostFunc(ctypes.c_void_p(stream), callback, None)
        assert status == 0, status

    return enqueue


def dense_steps(model, libcuda, tensors, nodes):
    """ONNX Runtime on a run of standard nodes."""
    graph, types = model.graph, tensor_types(model.graph)
    made = [name for node in nodes for name in node.output]
    read = {name for node in nodes for name in _reads(node)}
    later = {name for node in graph.node if node not in nodes for name in _reads(node)} | {o.name for o in graph.output}
    inputs, outputs = (
        [name for name in tensors if name in read and name not in made],
        [name for name in made if name in later],
    )
    values = [[helper.make_tensor_value_info(name, *types[name]) for name in side] for side in (inputs, outputs)]
    part = helper.make_graph(nodes, "part", *values, [t for t in graph.initializer if t.name in read])
    session = open_session(
        helper.make_model(
            part, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
        ).SerializeToString(),
        ["disable_quant_qdq"],
    )
    for name, (dtype, shape) in zip(outputs, _types(types, outputs), strict=True):
        tensors.setdefault(name, dirty(shape, dtype))

    def run():
        for name, value in zip(outputs, session.run(outputs, {name: tensors[name] for name in inputs}), strict=True):
            tensors[name][...] = value

    return [on_stream(libcuda, run)]


def _reads(node):
    inner = [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]
    return [*node.input, *(name for graph in inner for child in graph.node for name in _reads(child))]


def plugin_steps(layer, enqueue, libcuda, tensors, node):
    inputs = [dirty(in_layout(np.empty(shape, dtype), layout).shape, dtype) for dtype, shape, layout in layer.inputs]
    outputs = [tensors.setdefault(n, dirty(t[1], t[0])) for n, t in zip(node.output, layer.outputs, strict=True)]
    workspace = dirty([layer.workspace])

    def reformat():
        workspace.fill(0xFF)
        for buffer, name, (_, _, layout) in zip(inputs, node.input, layer.inputs, strict=True):
            buffer[...] = in_layout(tensors[name], layout)

    def check():
        assert intact(workspace), "the plugin wrote past the workspace that it declared"

    addresses = [[buffer.ctypes.data for buffer in side] for side in (inputs, outputs)]
    return [
        on_stream(libcuda, reformat),
        lambda stream: enqueue(*addresses, workspace.ctypes.data, stream),
        on_stream(libcuda, check),
    ]


def program(trt, registry, libcuda, model, layers, tensors):
    """One step after another, each a function of the stream. `tensors` starts with the inputs and outputs."""
    steps, layers = [], iter(layers)
    for is_plugin, nodes in itertools.groupby(model.graph.node, lambda node: node.domain == DOMAIN):
        if not is_plugin:
            steps += dense_steps(model, libcuda, tensors, list(nodes))
            continue
        for node, layer in zip(nodes, layers, strict=False):
            steps += plugin_steps(layer, layer.load(trt, registry), libcuda, tensors, node)
    return steps
