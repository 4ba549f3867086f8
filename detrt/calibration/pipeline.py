"""Calibration from end to end: samples frames, makes the INT8 model, and judges it on frames that were held out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from detrt.calibration.network import Network
from detrt.calibration.options import CalibrationOptions
from detrt.calibration.quantiser import Quantiser
from detrt.calibration.ranges import METHODS
from detrt.calibration.sensitivity import DamageProbe
from detrt.core.cache import scratch_folder
from detrt.core.errors import DetrtError
from detrt.core.files import sha256
from detrt.core.manifest import Manifest
from detrt.core.options import Paths, as_list
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import paths_of, sampled
from detrt.datasets.split import MIN_FRAMES, Split, split
from detrt.evaluation.checks import warn_of_poor_fit
from detrt.evaluation.verdict import Baseline, Judgement, held_out_frames
from detrt.graph.integrity import blaming, sealed
from detrt.graph.model import load_model, manifest_of


@dataclass(frozen=True)
class Calibrated:
    """An INT8 model that was not refused. Its text is the summary that `detrt calibrate` prints.

    Example:
        calibrated = calibrate("model.onnx", "photos/")
        print(calibrated.in_float, calibrated.judgement.verdict)
    """

    model: bytes = field(repr=False)
    manifest: Manifest
    in_float: list[str]  # the names of the sensitive blocks
    judgement: Judgement
    held_out: list[Path] = field(repr=False)

    def __str__(self) -> str:
        assert self.manifest.quantization
        share = self.manifest.quantization.share
        kept = f" Kept in float as sensitive: {', '.join(self.in_float)}." if self.in_float else ""
        return f"{share:.1%} of the multiply-adds are in INT8.{kept}\nAccuracy: {self.judgement}"


@contextmanager
def calibrating(model: Path, sources: Paths, options: CalibrationOptions, target: str) -> Iterator[Calibrated]:
    """Gives the INT8 form of `model`, or refuses it. The held-out frames exist until the block ends."""
    network, manifest = float_network(model)
    dataset = Dataset.load(options.data, options.images) if options.data else None
    with sampled(as_list(sources), options.frames, options.duration, MIN_FRAMES) as samples, scratch_folder() as folder:
        warn_of_poor_fit(manifest, [sample.size for source in samples for sample in source])
        parts = split(samples)
        baseline = Baseline.of(model, manifest.labels, held_out_frames(parts, dataset))
        baseline.require_enough(options.max_drop)

        with blaming(model):
            quantised = quantiser_for(model, network, parts, options.method).quantise(options.int8_share, target)
        candidate = folder / "int8.onnx"
        candidate.write_bytes(sealed(quantised.model))
        manifest = manifest_of(quantised.model)
        in_float = [block.name for block in quantised.in_float]
        del quantised, network  # the verdict needs their memory

        judgement = baseline.judge_model(candidate, options.max_drop)
        judgement.refuse_if_failed("INT8", _advice(options))
        yield Calibrated(candidate.read_bytes(), manifest, in_float, judgement, baseline.paths)


def float_network(model: Path) -> tuple[Network, Manifest]:
    graph, manifest = load_model(model)
    if manifest.quantization:
        raise DetrtError(f"{model} is calibrated already. Give the model that it came from.")
    with blaming(model):
        return Network(graph), manifest


def quantiser_for(model: Path, network: Network, parts: Split, method: str) -> Quantiser:
    """One that keeps its measurements in the cache. `network` is that of the file `model`."""
    probe = DamageProbe(paths_of(parts.sensitivity), candidates=24, used=8)
    manifest = manifest_of(network.model)
    return Quantiser(network, manifest, paths_of(parts.ranges), probe, method, model_hash=sha256(model))


def _advice(options: CalibrationOptions) -> str:
    other_method = next(method for method in METHODS if method != options.method)
    return (
        f"Keep more in float with --int8-share {0.75 * options.int8_share:.2g}, try --method {other_method}, "
        "give more varied frames, or stay with FP16."
    )
