"""Makes an INT8 model from sample frames, and keeps it only if it passes the gate."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx

from detrt.calibration import sensitivity
from detrt.calibration.network import Block, Network
from detrt.calibration.options import CalibrationOptions
from detrt.calibration.ranges import METHODS
from detrt.calibration.recipe import Recipe
from detrt.calibration.statistics import observe
from detrt.core.cache import cached
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.files import sha256
from detrt.core.manifest import Manifest
from detrt.core.options import Paths, as_list
from detrt.core.progress import Pace
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import Sample, digest_of, evenly, paths_of, sampled
from detrt.datasets.split import MIN_FRAMES, Split, split
from detrt.evaluation.checks import CheckFailedError, warn_of_poor_fit
from detrt.evaluation.gate import Gate
from detrt.evaluation.passes import batches_of, detect_all
from detrt.graph.integrity import blaming, sealed
from detrt.graph.model import load_model
from detrt.runtime.backend import Backend
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibrated:
    model: bytes = field(repr=False)
    manifest: Manifest
    in_float: list[str]  # the sensitive blocks
    evidence: str
    held_out: list[Path] = field(repr=False)

    def __str__(self) -> str:
        assert self.manifest.quantization
        kept = f" Kept in float as sensitive: {', '.join(self.in_float)}." if self.in_float else ""
        return (
            f"{self.manifest.quantization.share:.1%} of the multiply-adds are in INT8.{kept}\nPassed: {self.evidence}."
        )


@contextmanager
def calibrating(model: Path, sources: Paths, options: CalibrationOptions, target: str) -> Iterator[Calibrated]:
    """The held-out frames exist until the block ends."""
    graph, manifest = load_model(model)
    if manifest.quantization:
        raise DetrtError(f"{model} is calibrated already. Give the model that it came from.")
    with blaming(model):
        network = Network(graph)
    del graph
    dataset = Dataset.load(options.data, options.images) if options.data else None
    with sampled(as_list(sources), options.frames, options.duration, MIN_FRAMES) as samples:
        warn_of_poor_fit(manifest, [sample.size for source in samples for sample in source])
        parts = split(samples)
        with closing(CpuBackend(model)) as original:
            gate = gate_for(original, parts, dataset, options.max_drop)
            trials = evenly(parts.sensitivity, 3 * sensitivity.FRAMES)
            found = detect_all(original, paths_of(trials))
        expected = [(trials[index], found[index]) for index in sensitivity.busiest(found)]

        recipe, key = recipe_for(model, network, manifest, parts.ranges)
        kept = []
        if sum(block.share for block in network.blocks) > options.int8_share:
            damage = _damage(network, manifest, recipe, options.method, expected, key)
            kept = sensitivity.keep_in_float(damage, options.int8_share)
        blocks = [block for block in network.blocks if block not in kept]
        graph = recipe.apply(network, manifest, blocks, options.method, target)
        data = sealed(graph)

        log.info("Running the INT8 model on the held-out frames.")
        with closing(CpuBackend(graph)) as candidate:
            passed, evidence = gate.judge(candidate)
        if not passed:
            raise CheckFailedError(f"INT8 loses too much, so nothing was written: {evidence}. {_advice(options)}")
        yield Calibrated(data, candidate.manifest, [block.name for block in kept], evidence, gate.paths)


def _digests(samples: Sequence[Sample]) -> list[str]:
    return [sample.digest for sample in samples]


def gate_for(original: Backend, parts: Split, dataset: Dataset | None, max_drop: float) -> Gate:
    """On the labelled images that the other parts do not hold, or else on the part that is held out."""
    if dataset:
        used = set(_digests(parts.ranges + parts.sensitivity))
        images = {image: path for image, path in dataset.images.items() if digest_of(read_image(path)) not in used}
        dataset = replace(dataset, images=images)
    log.info("Running the original model on the held-out frames.")
    gate = Gate(partial(detect_all, original), original.manifest.labels, dataset or paths_of(parts.gate), max_drop)
    gate.require_enough()
    return gate


def recipe_for(model: Path, network: Network, manifest: Manifest, samples: Sequence[Sample]) -> tuple[Recipe, object]:
    """And its key in the cache. The file's hash covers its weights and, through the manifest, its preprocessing."""
    key = sha256(model), _digests(samples)
    made = False

    def make(path: Path) -> None:
        nonlocal made
        log.info("Collecting ranges on %d frames.", len(samples))
        made, pace = True, Pace(0)
        with blaming(model):
            observed = observe(network, manifest, batches_of(paths_of(samples), manifest.batch))
        log.info("Collected in %.0f s. Rounding the weights.", pace.elapsed)
        Recipe.derive(network, observed).save(path)

    recipe = Recipe.load(cached("ranges.npz", key, make))
    if not made:
        log.info("Using the cached ranges.")
    return recipe, key


def _damage(
    network: Network,
    manifest: Manifest,
    recipe: Recipe,
    method: str,
    expected: Sequence[tuple[Sample, Detections]],
    key: object,
) -> dict[Block, float]:
    samples, reference = zip(*expected, strict=True)

    def changed(block: Block) -> onnx.ModelProto:
        return recipe.apply(network, manifest, [block], method)

    def make(path: Path) -> None:
        log.info("Measuring the sensitivity of %d blocks on %d frames.", len(network.blocks), len(samples))
        batches = partial(batches_of, paths_of(samples), manifest.batch)
        path.write_text(json.dumps(sensitivity.measure(network.blocks, changed, batches, reference)))

    damage = json.loads(cached("sensitivity.json", (key, method, _digests(samples)), make).read_bytes())
    return dict(zip(network.blocks, damage, strict=True))


def _advice(options: CalibrationOptions) -> str:
    other = next(method for method in METHODS if method != options.method)
    labels = "" if options.data else " judge by AP itself with --data instances.json,"
    return (
        f"Keep more in float with --int8-share {0.75 * options.int8_share:.2g}, try --method {other}, give more "
        f"varied frames,{labels} or stay with FP16. If this loss is acceptable, raise --max-drop."
    )
