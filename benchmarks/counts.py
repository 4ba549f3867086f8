"""What can be known of GPU speed with no GPU: nodes, multiply-adds, and the kernels' registers and spills.

python -m benchmarks.counts MODEL.onnx...
"""

import argparse
import re
from pathlib import Path

import onnx

from detrt.calibration.network import Network
from detrt.cuda import nvrtc
from detrt.cuda.launchers import kernel_source

KERNEL_REPORT = re.compile(r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg", re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*")
    for path in parser.parse_args().models:
        network = Network(onnx.load(path))
        convolutions = sum(layer.macs for layer in network.layers.values() if layer.is_conv)
        share = convolutions / network.macs
        nodes = len(network.graph.node)
        print(f"{path}: {nodes} nodes, {network.macs / 1e9:.1f} G multiply-adds, {share:.0%} convolution")
    for capability in 87, 90:
        _, report = nvrtc.compile_cubin(kernel_source(), capability, "--ptxas-options=-v")
        for name, spills, registers in KERNEL_REPORT.findall(report):
            print(f"sm_{capability} {name}: {registers} registers, {spills} bytes spilled")


if __name__ == "__main__":
    main()
