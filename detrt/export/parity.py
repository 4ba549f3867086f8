"""Checks an exported file against PyTorch, and measures it on labelled images."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from detrt.core.detections import size_of
from detrt.core.matching import RAW_FRAME, SAME_PIXELS, Agreement, compare
from detrt.core.segment_matching import SAME_MASKS, compare_segments
from detrt.datasets.coco import Dataset
from detrt.evaluation.passes import detect_all
from detrt.evaluation.precision import Scored
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel


def compare_with_pytorch(loaded: "LoadedModel", path: Path, images: Sequence[Path]) -> dict[str, Agreement]:
    """Each comparison's result, by its title."""
    with closing(CpuBackend(path, as_is=True)) as backend:  # closed first, so that PyTorch has its memory
        ours = [detect_each(backend, [read_image(image)])[0] for image in images]
    manifest = backend.manifest

    same_pixels = []  # pairs of PyTorch's detections and ours
    raw_frames = []
    for frame, found in zip(map(read_image, images), ours, strict=True):
        size = manifest.resize.fitted(size_of(frame), manifest.canvas)
        raw_frames.append((loaded.reference(frame, size, manifest.canvas), found))
        our_pixels = resize(frame, size, manifest.resize.antialias)
        same_pixels.append((loaded.reference(our_pixels, size, manifest.canvas), found.rescaled(size_of(frame), size)))

    # A detection may fall on either side of the model's own threshold.
    near_threshold = max(SAME_PIXELS.min_score, loaded.score_threshold + SAME_PIXELS.score)
    tolerance = replace(SAME_PIXELS, min_score=near_threshold)
    results = {
        "against PyTorch on the same pixels": compare(same_pixels, tolerance, manifest.max_detections),
        "against PyTorch from the raw frame": compare(raw_frames, RAW_FRAME, manifest.max_detections),
    }
    if manifest.panoptic:
        results["of the segments"] = compare_segments(same_pixels, SAME_MASKS)
    return results


def measure_accuracy(path: Path, dataset: Dataset, categories: Mapping[int, int]) -> dict[str, float]:
    """The file's `ap` and `ap50`."""
    with closing(CpuBackend(path)) as backend:
        found = detect_all(backend, list(dataset.images.values()))
    figures = Scored(dataset, categories, found).figures
    return {"ap": figures["ap"] or 0.0, "ap50": figures["ap50"] or 0.0}
