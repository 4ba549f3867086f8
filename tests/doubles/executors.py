"""Stands in for a TensorRT engine on the emulated GPU."""

import math

from detrt.cuda.driver import bytes_at
from detrt.runtime.gpu.backend import tensor_specs
from tests.doubles import plugin_host


def tensors_at(specs, addresses):
    return {
        name: bytes_at(addresses[name], math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        for name, (shape, dtype) in specs.items()
    }


class GraphExecutor:
    """ONNX Runtime for the whole model or, given its plugin layers, for the parts between them."""

    description = "a test double"

    def __init__(self, driver, model, manifest, addresses, trt=None, layers=()):
        tensors = tensors_at(tensor_specs(manifest), addresses)
        if trt:
            self.steps = plugin_host.program(trt, trt.registry, driver.library, model, layers, tensors)
        else:
            self.steps = plugin_host.dense_steps(model, driver.library, tensors, list(model.graph.node))

    def enqueue(self, stream):
        for step in self.steps:
            step(stream)

    def can_capture(self, stream):
        return True

    def close(self):
        self.steps = None
