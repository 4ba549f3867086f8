"""What TensorRT-RTX makes of a model, read from its verbose log: kernels, bytes touched and waits for the host.

python -m benchmarks.plans MODEL.onnx... [--stock-detr] [--precision fp16] [--top 10]

It needs no GPU. Standard TensorRT may fuse otherwise. A loop's body counts once.
"""

import argparse
import logging
import math
import re
import tempfile
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

import onnx

from detrt.engines.builder import prepare
from detrt.engines.fallbacks import BuildSettings
from detrt.engines.graph import load_model
from detrt.engines.library import RTX, load_library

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
    sizes = (math.prod(map(int, re.findall(r"\d+", shape))) * _BYTES[kind] for shape, kind in _TENSOR.findall(tensors))
    return sum(sizes) / 1e6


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


def stock_detr(canvas: tuple[int, int]) -> onnx.ModelProto:
    """transformers' DETR-R50 in FP16, by PyTorch's exporter. It has no normalisation and no post-processing."""
    import torch

    from benchmarks.common import transformers_model
    from benchmarks.peers.subjects import Plain

    model = Plain(transformers_model()[0].half(), lambda model, x: model(x)[:2])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "stock.onnx")
        pixels = torch.zeros(1, 3, canvas[1], canvas[0], dtype=torch.float16)
        torch.onnx.export(model, (pixels,), path, opset_version=19, dynamo=True, verbose=False)
        return onnx.load(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="files from detrt export")
    parser.add_argument("--stock-detr", action="store_true", help="also DETR-R50's stock export, on the first canvas")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--top", type=int, default=0, help="list so many of the kernels that touch the most")
    args = parser.parse_args()
    costs = {path.name: cost_of(path, args.precision) for path in args.models}
    if args.stock_detr:
        costs["stock DETR-R50 export"] = cost_of_graph(stock_detr(load_model(args.models[0])[1].canvas))
    for name, cost in costs.items():
        print(f"{name}: {cost}")
        for kernel in sorted(cost.kernels, key=lambda kernel: -kernel.megabytes)[: args.top]:
            print(f"  {kernel.megabytes:7.1f} MB  {kernel.kind} {kernel.name}")


if __name__ == "__main__":
    main()
