"""What TensorRT-RTX makes of a model, read from its verbose log: kernels, bytes touched and waits for the host.

python -m benchmarks.plans MODEL.onnx... [--stock-detr] [--precision fp16] [--top 10]

It needs no GPU. Standard TensorRT may fuse otherwise. A loop's body counts once.
"""

import argparse
import tempfile
from pathlib import Path

import onnx

from detrt.graph.half import convert_trunk, mark_trunk
from detrt.graph.model import load_model
from tests.support.plan_costs import cost_of, cost_of_graph


def stock_detr(canvas: tuple[int, int]) -> onnx.ModelProto:
    """transformers' DETR-R50 by PyTorch's exporter, simplified, with its trunk in FP16 as ours is.

    It has no normalisation and no post-processing. The newer, dynamo-based exporter's plan touches a tenth more.
    """
    import onnxsim
    import torch

    from benchmarks.peers.subjects import Plain
    from tests.support.peers import transformers_model

    model = Plain(transformers_model()[0], lambda model, x: model(x)[:2])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "stock.onnx")
        width, height = canvas
        torch.onnx.export(model, (torch.zeros(1, 3, height, width),), path, opset_version=17, dynamo=False)
        graph, _ = onnxsim.simplify(onnx.load(path))
    mark_trunk(graph)
    convert_trunk(graph)
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="files from detrt export")
    parser.add_argument("--stock-detr", action="store_true", help="also DETR-R50's stock export, on the first canvas")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--top", type=int, default=0, help="list so many of the kernels that touch the most")
    args = parser.parse_args()
    costs = {path.name: cost_of(path, args.precision) for path in args.models}
    if args.stock_detr:
        _, manifest = load_model(args.models[0])
        costs["stock DETR-R50 export"] = cost_of_graph(stock_detr(manifest.canvas))
    for name, cost in costs.items():
        print(f"{name}: {cost}")
        for kernel in sorted(cost.kernels, key=lambda kernel: -kernel.megabytes)[: args.top]:
            print(f"  {kernel.megabytes:7.1f} MB  {kernel.kind} {kernel.name}")


if __name__ == "__main__":
    main()
