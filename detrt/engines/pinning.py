"""Holds the delicate layers to FP32 where FP16 is a builder flag, under which any layer may become FP16."""

from typing import Any

from detrt.graph.half import TRUNK_MARK


def _inputs(layer: Any) -> list[Any]:
    slots = map(layer.get_input, range(layer.num_inputs))
    return [tensor for tensor in slots if tensor is not None]


def _outputs(layer: Any) -> list[Any]:
    return list(map(layer.get_output, range(layer.num_outputs)))


def _pin(trt: Any, layer: Any) -> None:
    """Does nothing to a layer that takes no precision, or that works on integers."""
    kinds = trt.LayerType
    if layer.type in (kinds.CAST, kinds.RECURRENCE, kinds.ITERATOR, kinds.LOOP_OUTPUT, kinds.TRIP_LIMIT):
        return
    outputs = _outputs(layer)
    makes_floats = outputs[0].dtype == trt.float32
    compares_floats = layer.type == kinds.ELEMENTWISE and _inputs(layer)[0].dtype == trt.float32
    if makes_floats or compares_floats:
        layer.precision = trt.float32
    for slot, tensor in enumerate(outputs):
        if makes_floats and tensor.dtype == trt.float32:
            layer.set_output_type(slot, trt.float32)


def pin_outside_trunk(trt: Any, network: Any, trunk_tensors: set[str]) -> None:
    """A layer usually has its node's name. The one that adds a Gemm's bias has none, and is known by its output."""
    kinds = trt.LayerType
    read_in_fp32: set[str] = set()
    for index in reversed(range(network.num_layers)):
        layer = network.get_layer(index)
        outputs = _outputs(layer)
        if TRUNK_MARK in layer.name or any(tensor.name in trunk_tensors for tensor in outputs):
            if layer.type == kinds.PLUGIN_V3:
                read_in_fp32.add(_inputs(layer)[0].name)  # RoIAlign's boxes
            continue
        may_bring_weights = layer.type in (kinds.CONSTANT, kinds.SHUFFLE)  # the parser adds these, with no mark
        is_needed_in_fp32 = any(tensor.name in read_in_fp32 or tensor.is_network_output for tensor in outputs)
        if may_bring_weights and not is_needed_in_fp32:
            continue
        read_in_fp32.update(tensor.name for tensor in _inputs(layer))
        _pin(trt, layer)
