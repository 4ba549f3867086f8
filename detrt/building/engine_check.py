"""Compares an engine's detections with the FP32 model's."""

import base64
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from detrt.core.child import in_child
from detrt.core.detections import Detections, size_of
from detrt.core.manifest import reading
from detrt.core.matching import ENGINE, Agreement, compare
from detrt.core.segment_matching import LIKE_MASKS, compare_segments
from detrt.engines.sidecar import Sidecar, sidecar_path
from detrt.graph.integrity import blaming
from detrt.graph.model import load_model, with_manifest
from detrt.graph.qdq import remove_qdq
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.runtime.gpu.backend import SLOTS
from detrt.runtime.gpu.engine import open_engine
from detrt.video.sources import decode_image, read_image

Reference = dict[str, Any]  # as the sidecar stores it


@dataclass(frozen=True)
class EngineFindings:
    """How an engine compared with its model, and how fast it was."""

    agreements: dict[str, Agreement]  # by what was compared
    milliseconds: float  # from one frame to its boxes


def count_confident(reference: Reference) -> int:
    """How many of its detections an engine must reproduce."""
    return sum(found["confidence"] > ENGINE["fp16"].min_score for found in reference["detections"])


def _float_backend(path: Path) -> CpuBackend:
    """A calibrated model runs without its Q/DQ nodes. With them, its own noise would add to the engine's."""
    model, manifest = load_model(path)
    remove_qdq(model)
    return CpuBackend(with_manifest(model, replace(manifest, quantization=None)))


def make_references(model: Path, images: Sequence[Path]) -> list[Reference]:
    """Each image as a JPEG no larger than the model sees it, with the detections in that JPEG; fullest first."""
    references = []
    with blaming(model), closing(_float_backend(model)) as backend:
        manifest = backend.manifest
        for path in images:
            frame = read_image(path)
            size_on_canvas = manifest.resize.fitted(size_of(frame), manifest.canvas)
            frame = resize(frame, min(size_of(frame), size_on_canvas), antialias=True)
            jpeg = cv2.imencode(".jpg", frame)[1].tobytes()
            (found,) = detect_each(backend, [decode_image(jpeg, path)])
            references.append({"jpeg": base64.b64encode(jpeg).decode(), "detections": found.to_records()})
            if found.segments:
                references[-1]["segments"] = base64.b64encode(cv2.imencode(".png", found.segments.cells)[1]).decode()
    return sorted(references, key=count_confident, reverse=True)


def _compare(path: Path, sidecar: Sidecar, references: Sequence[Reference]) -> EngineFindings:
    manifest = sidecar.manifest
    with reading(sidecar_path(path), "Build the engine again."):
        frames = [decode_image(base64.b64decode(entry["jpeg"]), "A reference image") for entry in references]
        expected = [Detections.from_records(entry["detections"], manifest.labels) for entry in references]
    with closing(open_engine(path, sidecar)) as backend:
        first_sight = detect_each(backend, frames)
        # A video's frames replay a CUDA graph. It is captured on blank frames, so that stale output fails.
        for _ in range(2 * SLOTS):
            detect_each(backend, [np.zeros_like(frames[0])])
        began = time.perf_counter()
        replayed = detect_each(backend, frames[:1])
        milliseconds = 1000 * (time.perf_counter() - began)
    results = {
        title: compare(zip(expected, found, strict=False), ENGINE[sidecar.precision], manifest.max_detections)
        for title, found in (("against the FP32 model", first_sight), ("on a repeated frame size", replayed))
    }
    if manifest.panoptic:
        with reading(sidecar_path(path), "Build the engine again."):
            pairs = [
                (_with_segments(detections, reference, like=found), found)
                for detections, reference, found in zip(expected, references, first_sight, strict=True)
            ]
        results["of the segments"] = compare_segments(pairs, LIKE_MASKS)
    return EngineFindings(results, milliseconds)


def _with_segments(expected: Detections, reference: Reference, like: Detections) -> Detections:
    """`expected` with the reference's id map, on the grid of `like`."""
    assert like.segments
    cells = decode_image(base64.b64decode(reference["segments"]), "A reference id map")[..., 0]
    ids = np.array([record["segment_id"] for record in reference["detections"]], np.int32)
    return replace(expected, segments=replace(like.segments, id=ids, cells=cells))


def examine_engine(path: Path, sidecar: Sidecar, references: Sequence[Reference]) -> EngineFindings:
    """Loads it afresh, in a process that it may crash, and runs the references' frames."""
    return in_child("The engine's check", _compare, path, sidecar, references)
