"""What TensorRT-RTX makes of a graph, read from its verbose log: kernels, bytes touched and waits for the host."""

import logging
import math
import re
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

import onnx

from detrt.engines.builder import prepare
from detrt.engines.fallbacks import BuildSettings
from detrt.engines.library import RTX, load_library
from detrt.graph.model import load_model

_KERNEL = re.compile(r"^Name: (.+?), LayerType: (\w+), (.*)", re.MULTILINE)
_TENSOR = re.compile(r"Dimensions: \[([\d,]*)\].*?Datatype: (\w+)")
_BYTES = {"Bool": 1, "UInt8": 1, "Int8": 1, "Half": 2, "Float": 4, "Int32": 4, "UInt32": 4, "Int64": 8}


@dataclass(frozen=True)
class PlanKernel:
    name: str
    kind: str
    megabytes: float  # of its inputs, constants and outputs


@dataclass(frozen=True)
class PlanCost:
    kernels: list[PlanKernel]
    scratch_megabytes: float

    @property
    def megabytes(self) -> float:
        return sum(kernel.megabytes for kernel in self.kernels)

    @property
    def host_waits(self) -> int:
        return sum("copy_d2h" in kernel.name for kernel in self.kernels)

    def __str__(self) -> str:
        return (
            f"{len(self.kernels)} kernels, {self.megabytes:.0f} MB touched, {self.host_waits} host waits, "
            f"{self.scratch_megabytes:.0f} MB of scratch"
        )


def _build_log(graph: onnx.ModelProto, precision: str) -> str:
    library = load_library(RTX)
    trt = library.api
    builder = library.start(trt.Builder)
    network = library.create_network(builder, precision)
    parser = trt.OnnxParser(network, library.logger)
    assert parser.parse(graph.SerializeToString()), parser.get_error(0)
    config = builder.create_builder_config()
    library.configure(config, BuildSettings(precision, plugins=False), 86)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED

    log = logging.getLogger("detrt.engines.library")
    messages = BufferingHandler(capacity=1 << 30)
    log.addHandler(messages)
    log.setLevel(logging.DEBUG)
    try:
        assert builder.build_serialized_network(network, config), library.recent_errors()
    finally:
        log.removeHandler(messages)
        log.setLevel(logging.NOTSET)
    return "\n".join(record.getMessage() for record in messages.buffer)


def _megabytes(tensors: str) -> float:
    """The size of all the tensors that a kernel's line of the log lists."""
    total = 0
    for shape, element_type in _TENSOR.findall(tensors):
        elements = math.prod(int(size) for size in re.findall(r"\d+", shape))
        total += elements * _BYTES[element_type]
    return total / 1e6


def cost_of_graph(graph: onnx.ModelProto, precision: str = "fp16") -> PlanCost:
    """The cost of the plan for sm86 that TensorRT-RTX builds from `graph` as it stands."""
    log = _build_log(graph, precision)
    kernels = [PlanKernel(name, kind, _megabytes(tensors)) for name, kind, tensors in _KERNEL.findall(log)]
    scratch = int(re.findall(r"Total Activation Memory: (\d+)", log)[-1])
    return PlanCost(kernels, scratch / 1e6)


def cost_of(model: Path, precision: str = "fp16") -> PlanCost:
    """The cost of the plan that `detrt build MODEL --target sm86` makes."""
    graph = prepare(load_model(model)[0], load_library(RTX), BuildSettings(precision, plugins=False))
    return cost_of_graph(graph, precision)
