"""Describes a model, and shows what it makes of a frame or of a data set's boxes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2

from detrt.api.arguments import InspectArguments
from detrt.api.models.backends import file_for, is_engine, require_named
from detrt.api.verb import verb
from detrt.core.classes import learnt_classes
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.core.files import atomic, require_output
from detrt.datasets.coco import Dataset
from detrt.engines.plugins import plugin_name
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.checks import warn_of_poor_fit
from detrt.graph.integrity import blaming
from detrt.graph.lowering import operator_of
from detrt.graph.model import detection_nodes, load_model
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.anchors import coverage, levels_of
from detrt.inspection.attention import follow_detr
from detrt.inspection.proposals import follow_faster_rcnn
from detrt.inspection.stages import stages_of
from detrt.inspection.views import Question
from detrt.outputs.ownership import marked, require_replaceable
from detrt.video.sources import read_image

log = logging.getLogger(__name__)


@verb(InspectArguments)
def inspect(arguments: InspectArguments) -> dict[str, Any]:
    """Describes a model, and draws its steps on `image`. Returns what `detrt inspect --json` writes.

    Example:
        print(inspect("model.onnx", "missed.jpg", box=(40, 60, 120, 300))["box"])
    """
    model = arguments.model
    image = arguments.image
    output = arguments.output
    point = arguments.point
    box = arguments.box
    data = arguments.data
    images = arguments.images
    size = arguments.size
    require_named([model], size)
    if (point is not None or box is not None) and not image:
        raise DetrtError("--point and --box are places in an image. Give one: detrt inspect MODEL IMAGE")
    if images and not data:
        raise DetrtError("--images names the images of --data. Add that.")
    question = _question(Path(image), Path(output), arguments.conf, point, box) if image else None
    dataset = Dataset.load(data, images) if data else None
    path = file_for(model, size_of(question.frame) if question else None, size)
    result: dict[str, Any] = {"model": str(model)}

    sidecar = Sidecar.load(path) if is_engine(path) else None
    if sidecar:
        facts = "precision", "library", "version", "capability", "plugins", "checked"
        result |= {"manifest": sidecar.manifest.to_dict(), "engine": {name: getattr(sidecar, name) for name in facts}}
    anatomy = _source_of(path, sidecar, needed=bool(image or data)) if sidecar else Anatomy(load_model(path)[0])
    described = sidecar or anatomy
    assert described
    result["classes"] = {str(index): name for index, name in learnt_classes(described.manifest.labels).items()}
    if anatomy is None:
        return result

    is_detr = anatomy.manifest.family == "detr"
    result.setdefault("manifest", anatomy.manifest.to_dict())
    plugins = {plugin_name(type(operator_of(node))) for node in detection_nodes(anatomy.model)}
    result |= {"stages": stages_of(anatomy), "plugins": sorted(plugins)}
    if not is_detr:
        levels = levels_of(anatomy)
        result["anchors"] = [{"stride": level.stride, "sides": level.sides.tolist()} for level in levels]
        if dataset:
            result["coverage"] = coverage(levels, dataset, anatomy.manifest)
    elif dataset:
        raise DetrtError(
            f"--data shows how anchors cover boxes, and {model} is a DETR, which has none. Try detrt eval."
        )
    if question and image:
        warn_of_poor_fit(anatomy.manifest, [size_of(question.frame)])
        with blaming(path):
            findings = (follow_detr if is_detr else follow_faster_rcnn)(anatomy, question)
        files = {name: Path(output, f"{Path(image).stem}-{name}.png") for name in findings.pictures}
        for file in files.values():
            require_replaceable(file, "Give -o another folder, or delete it.")
        Path(output).mkdir(exist_ok=True)
        for name, picture in findings.pictures.items():
            with atomic(files[name]) as draft:
                draft.write_bytes(marked(cv2.imencode(".png", picture)[1].tobytes()))
        result |= {"pictures": {name: str(file) for name, file in files.items()}, "box": findings.trail}
    return result


def _question(
    image: Path, output: Path, conf: float, point: Sequence[float] | None, box: Sequence[float] | None
) -> Question:
    if output.exists() and not output.is_dir():
        raise DetrtError(f"{output} is not a folder. Give -o a folder for the pictures.")
    require_output(output / "picture.png" if output.exists() else output)
    frame = read_image(image)
    size = size_of(frame)
    for flag, place, form in ("--point", point, "X,Y"), ("--box", box, "X1,Y1,X2,Y2"):
        if place is not None and not (
            len(place) == len(form.split(","))
            and all(0 <= value <= side for value, side in zip(place, 2 * size, strict=False))
            and all(low < high for low, high in zip(place, place[2:], strict=False))
        ):
            given = ",".join(f"{value:g}" for value in place)
            raise DetrtError(f"{flag} is {given}. Give {form} in pixels from the top left, within {size[0]}x{size[1]}.")
    return Question(frame, conf, None if point is None else tuple(point), None if box is None else tuple(box))


def _source_of(engine: Path, sidecar: Sidecar, needed: bool) -> Anatomy | None:
    """A plan shows nothing of its inside, so the ONNX file beside it stands in."""
    path = engine.parent / sidecar.model
    if path.is_file():
        graph, manifest = load_model(path)
        if manifest in (sidecar.manifest, replace(sidecar.manifest, quantization=None, accuracy=manifest.accuracy)):
            log.info("The stages%s are those of %s, on the CPU.", " and pictures" * needed, path)
            return Anatomy(graph)
    problem = f"An engine cannot be opened up, and the {sidecar.model} that {engine} was built from is not beside it."
    if needed:
        raise DetrtError(f"{problem} Inspect that file.")
    log.info("%s Inspect that file for the stages.", problem)
    return None
