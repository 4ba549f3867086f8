"""An exported graph that can be walked, and run for any of its tensors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image
from detrt.core.errors import DetrtError
from detrt.graph.index import GraphIndex
from detrt.graph.model import QDQ, manifest_of
from detrt.runtime.cpu.backend import open_model, run_frames

Values = dict[str, NDArray[Any]]


class InspectedFrame(NamedTuple):
    values: Values  # the frame's part of each tensor that was asked for, and of the model's outputs
    detections: Detections
    scaled_size: Size  # on the canvas


class Anatomy(GraphIndex):
    """A model's graph, with searches that raise an error where it is not as detrt exports it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model.graph)
        self.model = model
        self.manifest = manifest_of(model)
        for node in model.graph.node:  # a calibrated file may record no shapes for its Q and DQ nodes
            if node.op_type in QDQ and node.input[0] in self.shapes:
                self.shapes[node.output[0]] = self.shapes[node.input[0]]

    def before(self, *tensors: str) -> set[str]:
        """These tensors, and all that they are computed from."""
        return self.upstream(tensors)

    def nodes(self, op_type: str, before: str) -> list[onnx.NodeProto]:
        """The nodes of this type that the tensor `before` is computed from, in order."""
        sources = self.before(before)
        found = [node for node in self.graph.node if node.op_type == op_type and sources.intersection(node.output)]
        if not found:
            raise self.unfamiliar()
        return found

    def nearest(self, op_type: str, tensor: str) -> onnx.NodeProto:
        """The first node of this type on the way back from `tensor`, through each node's first input."""
        while node := self.producer.get(tensor):
            if node.op_type == op_type:
                return node
            tensor = node.input[0]
        raise self.unfamiliar()

    def readers(self, tensors: Iterable[str]) -> list[onnx.NodeProto]:
        """The consumers of these tensors."""
        return [node for tensor in tensors for node in self.consumers(tensor)]

    def constant(self, name: str) -> NDArray[Any] | None:
        """The tensor's value, if it is a constant."""
        return self.value(name) if name in self.constants else None

    def unfamiliar(self) -> DetrtError:
        """The error for a graph that lacks what was searched for."""
        return DetrtError(f"The graph of {self.manifest.source} is not as detrt exports it. Export it again.")

    def run(self, frame: Image, tensors: Iterable[str]) -> InspectedFrame:
        """Runs one frame, and keeps these tensors. The graph loses its weights, so this can be done only once."""
        for name in set(tensors) - set(self.manifest.outputs):
            self.graph.output.add(name=name)
        session = open_model(self.model, self.manifest, as_is=True)  # the rewrites would remove inner tensors
        outputs = run_frames(session, self.manifest, [frame])
        (detections,) = outputs.detections()
        width, height = outputs.scaled_sizes[0].tolist()
        values = {name: batch[0] for name, batch in outputs.tensors.items()}
        return InspectedFrame(values, detections, (width, height))
