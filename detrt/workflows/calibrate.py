"""Makes an INT8 model from sample frames, and keeps it only if it passes the gate."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from detrt.cache import cached
from detrt.calibration import sensitivity
from detrt.calibration.gate import Gate
from detrt.calibration.network import Block, Network
from detrt.calibration.placement import TARGETS
from detrt.calibration.ranges import DEFAULT_METHOD, METHODS
from detrt.calibration.recipe import Recipe
from detrt.calibration.split import MIN_FRAMES, Split, split
from detrt.calibration.statistics import observe
from detrt.detections import Detections
from detrt.engines.graph import load_model
from detrt.engines.integrity import blaming, sealed
from detrt.errors import DetrtError
from detrt.evaluation.coco import Dataset
from detrt.evaluation.passes import batches_of, detect_all
from detrt.evaluation.sampling import DEFAULT_FRAMES, Sample, digest_of, evenly, paths_of, sampled
from detrt.files import atomic, require_onnx_output, sha256
from detrt.manifest import Manifest
from detrt.progress import Pace
from detrt.runtime.backend import Backend
from detrt.runtime.cpu import CpuBackend
from detrt.runtime.sources import read_image
from detrt.workflows.checks import CheckFailedError, Paths, as_list, warn_of_poor_fit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    target: str = "tensorrt"
    frames: int = DEFAULT_FRAMES
    duration: float | None = None
    method: str = DEFAULT_METHOD
    int8_share: float = 0.8
    max_drop: float = 1.0
    data: str | Path | None = None
    images: str | Path | None = None

    def __post_init__(self) -> None:
        for flag, value, valid, cure in (
            ("--for", self.target, self.target in TARGETS, f"Choose {' or '.join(TARGETS)}."),
            ("--method", self.method, self.method in METHODS, f"Choose one of {', '.join(METHODS)}."),
            ("--int8-share", self.int8_share, 0 < self.int8_share <= 1, "Give a share above 0, up to 1."),
            ("--max-drop", self.max_drop, 0 < self.max_drop < math.inf, "Give a number of AP points above 0."),
            ("--images", self.images, self.data or not self.images, "It names the images of --data; add that."),
        ):
            if not valid:
                raise DetrtError(f"{flag} is {value}. {cure}")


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


def calibrate(model: str | Path, sources: Paths, path: str | Path, **options: Any) -> Calibrated:
    """Writes the INT8 form of an exported `model` to `path`. `sources` are folders, images, videos or cameras.

    `options` are the flags of `detrt calibrate`, with `target` for --for. If the result loses too much, nothing
    is written.
    """
    model, path = Path(model), Path(path)
    require_onnx_output(path, [model])
    with calibrating(model, sources, Options(**options)) as calibrated, atomic(path) as draft:
        draft.write_bytes(calibrated.model)
    return calibrated


@contextmanager
def calibrating(model: Path, sources: Paths, options: Options) -> Iterator[Calibrated]:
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
        graph = recipe.apply(network, manifest, blocks, options.method, options.target)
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


def _advice(options: Options) -> str:
    other = next(method for method in METHODS if method != options.method)
    labels = "" if options.data else " judge by AP itself with --data instances.json,"
    return (
        f"Keep more in float with --int8-share {0.75 * options.int8_share:.2g}, try --method {other}, give more "
        f"varied frames,{labels} or stay with FP16. If this loss is acceptable, raise --max-drop."
    )
