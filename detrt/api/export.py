"""Exports a model, and checks the file against PyTorch before it is kept."""

from dataclasses import replace
from pathlib import Path

import onnx

from detrt.api.arguments import ExportArguments
from detrt.api.given_model import CHECK_IMAGES_FROM_DATA, GivenModel
from detrt.api.verb import verb
from detrt.core.canvas import round_canvas
from detrt.core.files import atomic, require_onnx_output
from detrt.core.manifest import Manifest
from detrt.datasets.coco import Dataset
from detrt.evaluation.checks import check_images, conclude
from detrt.export.canvas_choice import choose_canvas
from detrt.export.options import CheckpointOptions
from detrt.export.parity import compare_with_pytorch, measure_accuracy
from detrt.export.preprocessing import require_accuracy
from detrt.export.settings import warn_of_assumptions
from detrt.families import ModelOptions
from detrt.families.identify import family_named
from detrt.graph.integrity import sealed
from detrt.graph.model import manifest_of, with_manifest
from detrt.tuning.levers import traced_levers
from detrt.tuning.options import ShrinkOptions
from detrt.tuning.shrink import shrink
from detrt.video.sources import read_image


@verb(ExportArguments)
def export_onnx(arguments: ExportArguments) -> Manifest:
    """Writes a model as a fixed-shape ONNX file, and returns its manifest.

    `model` is a live model, or anything that `detrt export` takes. `size` and `like` are (width, height). If the
    file does not agree with PyTorch on the `check` images, nothing is written.

    Example:
        manifest = export_onnx("person.pth", "person.onnx", like=(1920, 1080), labels=["background", "person"])
    """
    require_onnx_output(Path(arguments.path))
    settings = arguments.given(ModelOptions)
    canvas = round_canvas(arguments.size) if arguments.size else None
    dataset = Dataset.load(arguments.data, arguments.images) if arguments.data else None
    frames = check_images(arguments.check or (_first_with_objects(dataset) if dataset else None))

    given = GivenModel(arguments.model, arguments.given(CheckpointOptions, ModelOptions), dataset)
    given.loaded.require_same_as_live(map(read_image, frames))
    categories = dataset.category_ids(given.loaded.labels) if dataset else {}
    if dataset:
        given.fit_preprocessing(dataset, categories, canvas)
    loaded = given.loaded

    from detrt.export.trace import trace  # late, so that bad arguments are refused before PyTorch loads

    graph, manifest = trace(loaded, canvas or choose_canvas(loaded, arguments.like, dataset), arguments.batch)
    manifest = replace(manifest, levers=traced_levers(settings, family_named(loaded.family).levers))
    with atomic(Path(arguments.path)) as draft:
        draft.write_bytes(sealed(with_manifest(graph, manifest)))
        results = compare_with_pytorch(loaded, draft, frames)
        cure = "Nothing was written. The model may have parts that detrt does not reproduce."
        manifest = replace(manifest, checked=conclude(results, "The exported model", cure))
        if arguments.levers:
            graph = _shrunk(with_manifest(graph, manifest), draft, arguments.part(ShrinkOptions), dataset)
            manifest = manifest_of(graph)
        if dataset:
            manifest = replace(manifest, accuracy=measure_accuracy(draft, dataset, categories))
            require_accuracy(manifest.accuracy["ap"], dataset)
        draft.write_bytes(sealed(with_manifest(graph, manifest)))
    if manifest.assumed and not dataset:
        warn_of_assumptions(manifest.source, manifest.assumed, loaded.assumption_phrases)
    return manifest


def _first_with_objects(dataset: Dataset) -> list[Path]:
    occupied = {box["image_id"] for box in dataset.annotations}
    return [path for image, path in dataset.images.items() if image in occupied][:CHECK_IMAGES_FROM_DATA]


def _shrunk(graph: onnx.ModelProto, draft: Path, shrinking: ShrinkOptions, dataset: Dataset | None) -> onnx.ModelProto:
    """The graph with the levers that are fitted to frames. It is left in `draft` too."""
    draft.write_bytes(graph.SerializeToString())
    graph = shrink(draft, shrinking, dataset)
    draft.write_bytes(graph.SerializeToString())
    return graph
