"""What FP16 and INT8 cost in AP, and what calibrating costs in time and memory.

python -m benchmarks.int8 model.onnx CALIBRATION_IMAGES instances.json [ROW...] [--keep FOLDER]

fp16                       its rounding and range, simulated
tensorrt, cpu              the command `detrt calibrate --for ...` at its defaults
percentile, mse, entropy   every block in INT8, with that method
wide2, wide4               the same with the default's ranges widened, which throws away one bit or two
ranges                     the time to collect ranges, against a plain pass
"""

import argparse
import pickle
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.process import timed
from detrt.calibration.network import Network
from detrt.calibration.options import DEFAULT_METHOD
from detrt.calibration.pipeline import quantiser_for
from detrt.calibration.ranges import METHODS
from detrt.calibration.statistics import observe
from detrt.core.detections import Detections
from detrt.core.matching import drift
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import sampled
from detrt.datasets.split import split
from detrt.evaluation.passes import batches_of, detect_all
from detrt.evaluation.precision import Scored, difference
from detrt.graph.model import load_model
from detrt.runtime.cpu.backend import CpuBackend
from tests.support.half import simulate_half

ROWS = ("fp16", "tensorrt", "cpu", *METHODS, "wide2", "wide4", "ranges")


def backend_for(row: str, model: Path, frames: Path, folder: Path) -> CpuBackend:
    if row == "fp32":
        return CpuBackend(model)
    if row in ("tensorrt", "cpu"):
        path = folder / f"{row}.onnx"
        print(timed(sys.executable, "-m", "detrt", "calibrate", model, frames, "--for", row, "-o", path), flush=True)
        return CpuBackend(path)
    graph, manifest = load_model(model)
    if row == "fp16":
        return CpuBackend(simulate_half(graph), as_is=True)
    network = Network(graph)
    with sampled([frames]) as samples:
        recipe = quantiser_for(model, network, split(samples), DEFAULT_METHOD).recipe
    if row not in METHODS:
        factor = int(row.removeprefix("wide"))
        widened = {name: (factor * low, factor * high) for name, (low, high) in recipe.ranges[DEFAULT_METHOD].items()}
        recipe = replace(recipe, ranges={row: widened})
    return CpuBackend(recipe.apply(network, manifest, network.blocks, row))


def time_ranges(model: Path, frames: Path) -> None:
    """Each includes opening its session."""
    graph, manifest = load_model(model)
    network = Network(graph)
    with sampled([frames]) as samples:
        paths = [sample.path for sample in split(samples).ranges]
        began = time.perf_counter()
        detect_all(CpuBackend(model), paths)
        plain = time.perf_counter() - began
        observe(network, manifest, batches_of(paths, manifest.batch))
        ranges = time.perf_counter() - began - plain
    print(f"ranges on {len(paths)} images: {ranges:.0f} s; a plain pass: {plain:.0f} s ({ranges / plain:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "frames", "data":
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--keep", type=Path, help="a folder for each row's detections, so that a run can resume")
    args = parser.parse_intermixed_args()
    dataset = Dataset.load(args.data)
    categories = dataset.category_ids(load_model(args.model)[1].labels)

    def detect(row: str, folder: Path) -> tuple[float, list[Detections]]:
        file = folder / f"{row}.pickle"
        if not file.exists():
            backend = backend_for(row, args.model, args.frames, folder)
            share = backend.manifest.quantization.share if backend.manifest.quantization else 0
            file.write_bytes(pickle.dumps((share, detect_all(backend, list(dataset.images.values())))))
        return pickle.loads(file.read_bytes())

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        _, expected = detect("fp32", folder)
        reference = Scored(dataset, categories, expected)
        print(f"fp32: {reference.figures['ap']:.2f} AP on {reference.images} images", flush=True)
        for row in args.rows:
            if row == "ranges":
                time_ranges(args.model, args.frames)
                continue
            share, found = detect(row, folder)
            change = difference(Scored(dataset, categories, found), reference)
            moved = drift(zip(expected, found, strict=True))
            print(f"{row}: {share:.1%} in INT8, {change}, drift {moved:.3f}", flush=True)


if __name__ == "__main__":
    main()
