"""Exports a model, and checks the file against PyTorch before it is kept."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import onnx

from detrt.api.arguments import ExportArguments
from detrt.api.verb import verb
from detrt.core.canvas import Size, round_canvas
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.files import atomic, require_onnx_output
from detrt.core.manifest import Manifest
from detrt.core.matching import RAW_FRAME, SAME_PIXELS, Agreement, compare
from detrt.core.segment_matching import SAME_MASKS, compare_segments
from detrt.datasets.coco import Dataset
from detrt.datasets.labels import Labels, fit_labels, given_labels, has_names, named_by_checkpoint, named_by_data
from detrt.datasets.sampling import evenly
from detrt.evaluation.checks import check_images, conclude
from detrt.evaluation.passes import detect_all
from detrt.evaluation.precision import Scored
from detrt.export.preprocessing import find_preprocessing, reloaded, require_accuracy
from detrt.export.settings import Choices, warn_of_assumptions
from detrt.families import ModelOptions
from detrt.families.names import classify
from detrt.graph.integrity import sealed
from detrt.graph.model import manifest_of, tensor_types, with_manifest
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, resize
from detrt.tuning.levers import TRACED
from detrt.tuning.options import ShrinkOptions
from detrt.tuning.shrink import shrink
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.families import Family

log = logging.getLogger(__name__)

MAX_TENSOR_ELEMENTS = 2**31 - 1
CHECK_IMAGES_FROM_DATA = 5
IMAGES_FOR_ORIENTATION = 24
LABELS_SHOWN = 8


def load_family(model: Any, weights: str | Path | None = None, allow_pickle: bool = False, **settings: Any) -> "Family":
    kind, model = classify(model)
    choices = Choices(ModelOptions(**settings))
    if kind == "ready":
        raise DetrtError(f"{model} is exported already. Give the checkpoint or the name that it came from.")
    with needs_extra("export", "Exporting a model"):
        from detrt.export import loading, trace  # noqa: F401 (all that an export will need)
    family = loading.load(kind, model, Path(weights) if weights else None, allow_pickle, choices)
    family.trim(choices)
    choices.require_all_used()
    choices.report()
    family.assumed = choices.assumed
    family.open_settings = choices.open_settings
    family.other_models = choices.other_models
    checkpoint = weights or (model if kind == "checkpoint" else None)
    if checkpoint and not has_names(family.labels):
        family.labels = named_by_checkpoint(family.labels, family.saved_names, Path(checkpoint), family.has_background)
    return family


@verb(ExportArguments)
def export_onnx(arguments: ExportArguments) -> Manifest:
    """Writes a model as a fixed-shape ONNX file, and returns its manifest.

    `model` is a live model, or anything that `detrt export` takes. `size` and `like` are (width, height). If the
    file does not agree with PyTorch on the `check` images, nothing is written.

    Example:
        manifest = export_onnx("person.pth", "person.onnx", like=(1920, 1080), labels=["background", "person"])
    """
    path = Path(arguments.path)
    require_onnx_output(path)
    shrinking = arguments.part(ShrinkOptions)
    settings = arguments.given(ModelOptions)
    canvas = round_canvas(arguments.size) if arguments.size else None
    dataset = Dataset.load(arguments.data, arguments.images) if arguments.data else None
    frames = check_images(arguments.check or (_first_with_objects(dataset) if dataset else None))
    names = given_labels(arguments.labels)

    load = partial(load_family, arguments.model, arguments.weights, arguments.allow_pickle)
    family = load(**settings)
    name_classes(family, names, dataset.path if dataset else None)
    if family.own_call:
        family.own_call.require_same_result(map(read_image, frames))
    categories = dataset.category_ids(family.labels) if dataset else {}
    if dataset:
        found = find_preprocessing(family, load, settings, dataset, categories, canvas)
        family = reloaded(family, load, settings, found)
    canvas = canvas or (family.canvas_for(arguments.like) if arguments.like else _default_canvas(family, dataset))
    graph, manifest = trace_family(family, canvas, arguments.batch)
    manifest = replace(manifest, levers={name: settings[name] for name in TRACED if settings.get(name) is not None})

    with atomic(path) as draft:
        draft.write_bytes(sealed(with_manifest(graph, manifest)))
        results = compare_with_pytorch(family, draft, frames)
        cure = "Nothing was written. The model may have parts that detrt does not reproduce."
        manifest = replace(manifest, checked=conclude(results, "The exported model", cure))
        if shrinking.levers:
            draft.write_bytes(with_manifest(graph, manifest).SerializeToString())
            graph = shrink(draft, shrinking, dataset)
            manifest = manifest_of(graph)
            draft.write_bytes(graph.SerializeToString())
        if dataset:
            with closing(CpuBackend(draft)) as backend:
                figures = Scored(dataset, categories, detect_all(backend, list(dataset.images.values()))).figures
            manifest = replace(manifest, accuracy={name: figures[name] or 0.0 for name in ("ap", "ap50")})
            require_accuracy(manifest.accuracy["ap"], dataset)
        draft.write_bytes(sealed(with_manifest(graph, manifest)))
    if manifest.assumed and not dataset:
        warn_of_assumptions(manifest.source, manifest.assumed)
    return manifest


def _first_with_objects(dataset: Dataset) -> list[Path]:
    occupied = {box["image_id"] for box in dataset.annotations}
    return [path for image, path in dataset.images.items() if image in occupied][:CHECK_IMAGES_FROM_DATA]


def _default_canvas(family: "Family", dataset: Dataset | None) -> Size:
    """One that holds any landscape frame, or any portrait one if the data is all portrait."""
    width, height = family.canvas_for(None)
    if dataset is None or family.resize.stretch or family.size_limit:
        return width, height
    sizes = (size_of(read_image(path)) for path in evenly(list(dataset.images.values()), IMAGES_FOR_ORIENTATION))
    is_portrait = all(frame_width < frame_height for frame_width, frame_height in sizes)
    return (height, width) if is_portrait else (width, height)


def name_classes(family: "Family", labels: Labels | Literal["coco"] | None, data: Path | None) -> None:
    from detrt.export.loading import coco_labels
    from detrt.export.panoptic_family import PanopticFamily

    classes = len(family.labels)
    if isinstance(family, PanopticFamily) and isinstance(labels, Mapping) and len(labels) < classes:
        labels = {classes - 1: family.labels[-1], **labels}  # the published ones have 250 slots for ids up to 200
    if labels is not None:
        family.labels = fit_labels(coco_labels() if labels == "coco" else labels, classes, family.has_background)
    elif data:
        family.labels = named_by_data(family.labels, data, family.has_background)
    shown = ", ".join(f"{index} {label}" for index, label in enumerate(family.labels[:LABELS_SHOWN]))
    more = f", ... {classes - 1} {family.labels[-1]}" if classes > LABELS_SHOWN else ""
    hint = "" if has_names(family.labels) else " To name them, add --labels FILE."
    log.info("Classes: %s%s.%s", shown, more, hint)


def trace_family(family: "Family", canvas: Size, batch: int) -> tuple[onnx.ModelProto, Manifest]:
    from detrt.export.ops import OpaqueOperators
    from detrt.export.trace import trace

    log.info("Exporting on a %dx%d canvas.", *canvas)
    graph = trace(family.fixed_shape(canvas, OpaqueOperators()), canvas, batch)
    shapes = {name: shape for name, (_, shape) in tensor_types(graph.graph).items()}
    if math.prod(largest := max(shapes.values(), key=math.prod)) > MAX_TENSOR_ELEMENTS:
        raise DetrtError(
            f"The model would hold a tensor of shape {largest}, past TensorRT's limit of 2^31 elements. "
            "Choose a smaller --batch or --size."
        )
    return graph, family.manifest(canvas, batch, shapes["scores"][1])


def compare_with_pytorch(family: "Family", path: Path, images: Sequence[Path]) -> dict[str, Agreement]:
    with closing(CpuBackend(path, as_is=True)) as backend:  # closed first, so that PyTorch has its memory
        ours = [detect_each(backend, [read_image(image)])[0] for image in images]
    rule, canvas = backend.manifest.resize, backend.manifest.canvas
    same, raw = [], []
    for frame, found in zip(map(read_image, images), ours, strict=True):
        size = rule.fitted(size_of(frame), canvas)
        raw.append((family.reference(frame, size, canvas), found))
        on_our_pixels = family.reference(resize(frame, size, rule.antialias), size, canvas)
        same.append((on_our_pixels, found.rescaled(size_of(frame), size)))
    limit = backend.manifest.max_detections
    # A detection may fall on either side of the model's own threshold.
    near_threshold = max(SAME_PIXELS.min_score, family.score_threshold + SAME_PIXELS.score)
    return {
        "against PyTorch on the same pixels": compare(same, replace(SAME_PIXELS, min_score=near_threshold), limit),
        "against PyTorch from the raw frame": compare(raw, RAW_FRAME, limit),
    } | ({"of the segments": compare_segments(same, SAME_MASKS)} if backend.manifest.panoptic else {})
