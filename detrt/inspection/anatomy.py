"""An exported graph that can be walked, and run for any of its tensors."""

from collections.abc import Iterable
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, size_of
from detrt.core.errors import DetrtError
from detrt.graph.model import manifest_of, tensor_types, upstream
from detrt.runtime.backend import unpack
from detrt.runtime.cpu.backend import paint_canvas
from detrt.runtime.cpu.session import open_session, settings_for

Values = dict[str, NDArray[Any]]


class Anatomy:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.manifest = model, manifest_of(model)
        self.shapes = {name: shape for name, (_, shape) in tensor_types(model.graph).items()}
        self.producer = {name: node for node in model.graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:  # calibration records no shapes for the tensors that it adds
            if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[0] in self.shapes:
                self.shapes[node.output[0]] = self.shapes[node.input[0]]

    def before(self, *tensors: str) -> set[str]:
        return upstream(self.model.graph, tensors)

    def nodes(self, op_type: str, before: str) -> list[onnx.NodeProto]:
        """Those that `before` is computed from, in order."""
        sources = self.before(before)
        if found := [node for node in self.model.graph.node if node.op_type == op_type and sources & {*node.output}]:
            return found
        raise self.unfamiliar()

    def nearest(self, op_type: str, tensor: str) -> onnx.NodeProto:
        """Going back through each node's first input."""
        while node := self.producer.get(tensor):
            if node.op_type == op_type:
                return node
            tensor = node.input[0]
        raise self.unfamiliar()

    def readers(self, tensors: Iterable[str]) -> list[onnx.NodeProto]:
        wanted = set(tensors)
        return [node for node in self.model.graph.node if wanted.intersection(node.input)]

    def constant(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def unfamiliar(self) -> DetrtError:
        return DetrtError(f"The graph of {self.manifest.source} is not as detrt exports it. Export it again.")

    def run(self, frame: Image, tensors: Iterable[str]) -> tuple[Values, Detections, Size]:
        """The frame's part of each tensor, its detections, and its size on the canvas. The model is used up."""
        manifest, outputs = self.manifest, self.model.graph.output
        extra = list(set(tensors) - set(manifest.outputs))
        outputs.extend(onnx.ValueInfoProto(name=name) for name in extra)
        names, inputs = [*manifest.outputs, *extra], paint_canvas(manifest, [frame])
        values = open_session(self.model, settings_for(manifest.quantization)).run(names, inputs)
        width, height = inputs["size"][0].tolist()
        (found,) = unpack(values[: len(manifest.outputs)], [((width, height), size_of(frame))], manifest)
        return {name: value[0] for name, value in zip(names, values, strict=True)}, found, (width, height)
