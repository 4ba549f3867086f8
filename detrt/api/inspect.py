"""Describes a model, and shows what it makes of a frame or of a data set's boxes."""

import logging
from dataclasses import replace
from pathlib import Path

from detrt.api.arguments import InspectArguments
from detrt.api.models.backends import file_for, is_engine, require_named
from detrt.api.verb import verb
from detrt.core.classes import learnt_classes
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.datasets.coco import Dataset
from detrt.engines.plugins import plugin_name
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.checks import warn_of_poor_fit
from detrt.families.identify import find_family
from detrt.graph.integrity import blaming
from detrt.graph.lowering import operator_of
from detrt.graph.model import detection_nodes, load_model
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.inner_views import InnerViews
from detrt.inspection.pictures import require_picture_folder, write_pictures
from detrt.inspection.results import EngineSummary, InspectResult
from detrt.inspection.stages import stages_of
from detrt.inspection.views import Question
from detrt.video.sources import read_image

log = logging.getLogger(__name__)


@verb(InspectArguments)
def inspect(arguments: InspectArguments) -> InspectResult:
    """Describes a model, and draws its steps on `image`. Returns what `detrt inspect --json` writes.

    Example:
        print(inspect("model.onnx", "missed.jpg", box=(40, 60, 120, 300))["box"])
    """
    require_named([arguments.model], arguments.size)
    if arguments.images and not arguments.data:
        raise DetrtError("--images names the images of --data. Add that.")
    question = _question(arguments)
    dataset = Dataset.load(arguments.data, arguments.images) if arguments.data else None
    path = file_for(arguments.model, size_of(question.frame) if question else None, arguments.size)

    if is_engine(path):
        sidecar = Sidecar.load(path)
        result = _described(arguments, sidecar.manifest)
        result["engine"] = _engine_summary(sidecar)
        anatomy = _source_of(path, sidecar, needed=bool(question or dataset))
        if anatomy is None:
            return result
    else:
        anatomy = Anatomy(load_model(path)[0])
        result = _described(arguments, anatomy.manifest)

    views = _views_of(anatomy)
    result["stages"] = stages_of(views)
    result["plugins"] = sorted({plugin_name(type(operator_of(node))) for node in detection_nodes(anatomy.model)})
    if anchors := views.anchors():
        result["anchors"] = anchors
    if dataset:
        result["coverage"] = views.coverage(dataset)
    if question and arguments.image:
        warn_of_poor_fit(anatomy.manifest, [size_of(question.frame)])
        with blaming(path):
            findings = views.follow(question)
        result["pictures"] = write_pictures(findings.pictures, Path(arguments.output), Path(arguments.image).stem)
        result["box"] = findings.trail
    return result


def _question(arguments: InspectArguments) -> Question | None:
    point = None if arguments.point is None else tuple(arguments.point)
    box = None if arguments.box is None else tuple(arguments.box)
    if arguments.image:
        require_picture_folder(Path(arguments.output))
        return Question(read_image(Path(arguments.image)), arguments.conf, point, box)
    if point is not None or box is not None:
        raise DetrtError("--point and --box are places in an image. Give one: detrt inspect MODEL IMAGE")
    return None


def _views_of(anatomy: Anatomy) -> InnerViews:
    """Its family's views; or those that suit any model, if the family has none or is unknown."""
    family = find_family(anatomy.manifest.family)
    if family is None:
        log.warning(
            "This detrt does not know the model family %r, so it shows no inner steps.", anatomy.manifest.family
        )
    return family.views.load()(anatomy) if family and family.views else InnerViews(anatomy)


def _described(arguments: InspectArguments, manifest: Manifest) -> InspectResult:
    classes = {str(index): name for index, name in learnt_classes(manifest.labels).items()}
    return {"model": str(arguments.model), "manifest": manifest.to_dict(), "classes": classes}


def _engine_summary(sidecar: Sidecar) -> EngineSummary:
    return {
        "precision": sidecar.precision,
        "library": sidecar.library,
        "version": sidecar.version,
        "capability": sidecar.capability,
        "plugins": sidecar.plugins,
        "checked": sidecar.checked,
    }


def _source_of(engine: Path, sidecar: Sidecar, needed: bool) -> Anatomy | None:
    """The ONNX file beside an engine, which stands in for it since a plan shows nothing of its inside."""
    path = engine.parent / sidecar.model
    if path.is_file():
        graph, manifest = load_model(path)
        before_calibration = replace(sidecar.manifest, quantization=None, accuracy=manifest.accuracy)
        if manifest in (sidecar.manifest, before_calibration):
            log.info("The %s are those of %s, on the CPU.", "stages and pictures" if needed else "stages", path)
            return Anatomy(graph)
    problem = f"An engine cannot be opened up, and the {sidecar.model} that {engine} was built from is not beside it."
    if needed:
        raise DetrtError(f"{problem} Inspect that file.")
    log.info("%s Inspect that file for the stages.", problem)
    return None
