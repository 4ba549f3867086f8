"""Exports a model, and checks the file against PyTorch before it is kept."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from detrt.canvas import MAX_CANVAS_SIDE, STRIDE, Size, round_canvas
from detrt.detections import size_of
from detrt.engines.graph import tensor_types
from detrt.errors import DetrtError, needs_extra
from detrt.files import atomic, require_output
from detrt.manifest import Manifest
from detrt.matching import RAW_FRAME, SAME_PIXELS, Agreement, compare
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu import CpuBackend, resize
from detrt.runtime.sources import read_image
from detrt.workflows.checks import Paths, check_images, conclude
from detrt.workflows.labels import fit_labels
from detrt.workflows.names import TORCHVISION, canonical_name

if TYPE_CHECKING:
    from detrt.export.families import Family

log = logging.getLogger(__name__)

MAX_BATCH = 32


def load_family(model: Any, weights: Path | None = None) -> "Family":
    name = canonical_name(str(model)) if isinstance(model, str | Path) else None
    with needs_extra("export", "Exporting a model"):
        from detrt.export import families, pretrained, trace  # noqa: F401 (all that an export will need)
    if name is None:
        if weights:
            raise DetrtError("weights go with a model's name. Load them into a live model yourself.")
        return families.family_of(model)
    log.info("Loading %s.", name)
    return (pretrained.load_faster_rcnn if name in TORCHVISION else pretrained.load_detr)(name, weights)


def export_onnx(
    model: Any,
    path: str | Path,
    *,
    weights: str | Path | None = None,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    like: Size | None = None,
    short_side: int | None = None,
    batch: int = 1,
    check: Paths | None = None,
) -> Manifest:
    """Writes `model`, a name or a live torchvision FasterRCNN, as a fixed-shape ONNX file.

    `size` is the canvas as (width, height); `like` is a frame size to fit the canvas to instead. `check`
    names images or folders on which the file must agree with PyTorch; if it does not, nothing is written.
    """
    path = Path(path)
    if path.suffix.lower() != ".onnx":
        raise DetrtError(f"The output's name must end in .onnx, and {path} does not.")
    if size and like:
        raise DetrtError("Give the canvas with --size or with --like, not both.")
    if not 1 <= batch <= MAX_BATCH:
        raise DetrtError(f"--batch is {batch}. Choose 1 to {MAX_BATCH}.")
    if short_side is not None and not STRIDE <= short_side <= MAX_CANVAS_SIDE:
        raise DetrtError(f"--short-side is {short_side}. Choose {STRIDE} to {MAX_CANVAS_SIDE}.")
    require_output(path)
    canvas = round_canvas(size) if size else None
    images = check_images(check)

    family = load_family(model, Path(weights) if weights else None)
    if labels is not None:
        family.labels = fit_labels(labels, len(family.labels), family.background)
    if short_side:
        family.resize = family.resize.with_short_side(short_side)
    graph, manifest = trace_family(family, canvas or family.resize.canvas_for(like), batch)

    with atomic(path) as draft:
        save_model(graph, manifest, draft)
        results = compare_with_pytorch(family, draft, images)
        cure = "Nothing was written. The model may have parts that detrt does not reproduce."
        manifest = replace(manifest, checked=conclude(results, "The exported model", cure))
        save_model(graph, manifest, draft)
    return manifest


def trace_family(family: "Family", canvas: Size, batch: int) -> tuple[onnx.ModelProto, Manifest]:
    from detrt.export.ops import OpaqueOperators
    from detrt.export.trace import trace

    log.info("Exporting on a %dx%d canvas.", *canvas)
    graph = trace(family.fixed_shape(canvas, OpaqueOperators()), canvas, batch)
    return graph, family.manifest(canvas, batch, tensor_types(graph.graph)["scores"][1][1])


def save_model(graph: onnx.ModelProto, manifest: Manifest, path: Path) -> None:
    onnx.helper.set_model_props(graph, manifest.to_metadata())
    path.write_bytes(graph.SerializeToString())


def compare_with_pytorch(family: "Family", path: Path, images: Sequence[Path]) -> dict[str, Agreement]:
    same, raw = [], []
    with closing(CpuBackend(path)) as backend:
        rule, canvas = backend.manifest.resize, backend.manifest.canvas
        for image in images:
            frame = read_image(image)
            size = rule.fitted(size_of(frame), canvas)
            (found,) = detect_each(backend, [frame])
            raw.append((family.reference(frame, size, canvas), found))
            on_our_pixels = family.reference(resize(frame, size, rule.antialias), size, canvas)
            same.append((on_our_pixels, found.rescaled(size_of(frame), size)))
    limit = backend.manifest.max_detections
    # A detection may fall on either side of the model's own threshold.
    near_threshold = max(SAME_PIXELS.min_score, family.score_threshold + SAME_PIXELS.score)
    return {
        "against PyTorch on the same pixels": compare(same, replace(SAME_PIXELS, min_score=near_threshold), limit),
        "against PyTorch from the raw frame": compare(raw, RAW_FRAME, limit),
    }
