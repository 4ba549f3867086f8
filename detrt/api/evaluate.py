"""Scores a model against labels, against another model, or both."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detrt.api.arguments import EvaluateArguments
from detrt.api.models.backends import Model, require_named, require_runnable
from detrt.api.verb import verb
from detrt.core.classes import learnt_classes, name_key
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.matching import DRIFT_AT_ONE_AP, ENGINE, compare, drift
from detrt.core.options import Paths, as_list
from detrt.core.segments import crowding
from detrt.datasets.coco import Dataset
from detrt.datasets.options import SamplingOptions
from detrt.datasets.sampling import sampled
from detrt.evaluation.passes import detect_all, detect_in_turn
from detrt.evaluation.pictures import draw_worst, require_folder
from detrt.evaluation.precision import Scored, difference
from detrt.evaluation.quality import panoptic_quality, require_masks

log = logging.getLogger(__name__)

TOLERANCE = ENGINE["int8"]


def is_labelled(data: Paths) -> bool:
    return any(Path(str(name)).suffix.lower() == ".json" for name in as_list(data))


@verb(EvaluateArguments)
def evaluate(arguments: EvaluateArguments) -> dict[str, Any]:
    """Measures COCO AP or PQ, or compares two models. Returns what `detrt eval --json` writes.

    Example:
        print(evaluate("model.onnx", "instances.json")["ap"])
    """
    model = arguments.model
    against = arguments.against
    images = arguments.images
    size = arguments.size
    worst = arguments.worst
    models = [model, against] if against else [model]
    names = as_list(arguments.data)
    require_named(models, size)
    if against and not require_runnable(against):
        require_file(Path(against))  # before the first model has had its pass
    if images and not is_labelled(names):
        raise DetrtError("--images names the images of a COCO file, and --data is none. Give the folder as --data.")
    if not against and (worst or not is_labelled(names)):
        cause = (
            "--worst draws where two models differ" if is_labelled(names) else "AP needs labels: --data instances.json"
        )
        raise DetrtError(f"{cause}. To compare with another model, add --against OTHER.")
    if is_labelled(names) and (len(names) > 1 or arguments.given(SamplingOptions)):
        raise DetrtError("A COCO file is scored whole and alone. Leave out other --data, --frames and --duration.")
    if worst:
        require_folder(Path(worst), [])  # before a camera is watched

    with ExitStack() as stack:
        if dataset := Dataset.load(names[0], images) if is_labelled(names) else None:
            paths = list(dataset.images.values())
            titles = list(map(str, paths))
        else:
            sources = stack.enter_context(sampled(names, arguments.frames, arguments.duration))
            paths, titles = (
                [getattr(each, part) for source in sources for each in source] for part in ("path", "name")
            )
        if worst:
            require_folder(Path(worst), paths)
        passes = []
        for name in models:
            with closing(Model(name, arguments.backend, canvas=size)) as opened:
                passes.append(_pass_of(opened, paths, dataset, keep_masks=bool(against)))
        found = [each.found for each in passes]

        result: dict[str, Any] = {"model": str(model), "images": len(paths)}
        entries = [result]
        if against:
            result["against"] = {"model": str(against)}
            entries.append(result["against"])
        if dataset:
            if not (shared := set.intersection(*(set(each.categories.values()) for each in passes))):
                raise DetrtError(f"{model} and {against} have no class of {dataset.path} in common.")
            scores = []
            for entry, each in zip(entries, passes, strict=True):
                categories = {index: id_ for index, id_ in each.categories.items() if id_ in shared}
                scored = Scored(dataset, categories, each.found)
                entry |= scored.figures | {"classes": scored.classes} | each.quality
                scores.append(scored)
            result["left_out"] = dataset.left_out(categories)
            if against:
                change = difference(*scores)
                result["difference"] = asdict(change) | {"text": str(change)}
        if against:
            pairs = list(zip(*_in_shared_classes(found[1], found[0]), strict=True))
            result["agreement"] = _agreement(pairs)
            if worst:
                drawn = draw_worst(
                    Path(worst), paths, [pair[::-1] for pair in pairs], (str(model), str(against)), TOLERANCE
                )
                result["worst"] = [{"frame": titles[index], "picture": str(file)} for index, file in drawn.items()]
    return result


@dataclass(frozen=True)
class _ModelPass:
    found: list[Detections]
    categories: dict[int, int]  # as `Dataset.category_ids` gives them
    quality: dict[str, Any]  # the panoptic figures, if the model and the data have masks


def _pass_of(model: Model, paths: Sequence[Path], dataset: Dataset | None, keep_masks: bool) -> _ModelPass:
    """Masks are large, so each is scored as it comes, and kept only for a comparison with another model."""
    labels = model.manifest.labels
    categories = dataset.category_ids(labels) if dataset else {}
    if not (panoptic := model.manifest.panoptic):
        return _ModelPass(detect_all(model, paths), categories, {})

    found: list[Detections] = []
    crowded: list[int] = []

    def noted() -> Iterator[Detections]:
        for each in detect_in_turn(model, paths):
            found.append(each if keep_masks else replace(each, segments=None))
            if each.segments and each.segments.left_out:
                crowded.append(each.segments.left_out)
            yield each

    quality = {}
    if dataset and dataset.masks:
        require_masks(dataset)
        quality = panoptic_quality(dataset, dataset.categories_of(labels), noted())
    else:
        if dataset:
            log.info("%s has boxes only. For PQ, give a COCO panoptic file.", dataset.path)
        for _ in noted():
            pass
    if crowded:
        log.warning(
            "In %d of the %d frames, masks ran out. %s", len(crowded), len(found), crowding(panoptic, max(crowded))
        )
    return _ModelPass(found, categories, quality)


def _agreement(pairs: Sequence[tuple[Detections, Detections]]) -> dict[str, Any]:
    agreement = compare(pairs, TOLERANCE)
    counts = {name: getattr(agreement, name) for name in ("matched", "swapped", "missed", "extra")}
    if not agreement.total:
        return {"share": None, "drift": None, **counts, "text": str(agreement)}
    moved = drift(pairs)
    text = f"{agreement.share:.1%} ({agreement}). Drift: {moved:.3f}; {DRIFT_AT_ONE_AP} costs about 1 AP."
    return {"share": agreement.share, "drift": moved, **counts, "text": text}


def _in_shared_classes(*sides: list[Detections]) -> Sequence[list[Detections]]:
    """Numbers the classes alike, by name, and leaves out those that only one model knows."""
    labels = [list(map(name_key, side[0].class_names)) for side in sides]
    if labels[0] == labels[1]:
        return sides
    ours, theirs = ({name_key(name): name for name in learnt_classes(side[0].class_names).values()} for side in sides)
    shared = sorted(ours.keys() & theirs.keys())
    shown = [ours[key] for key in shared]
    if not shared:
        raise DetrtError("The two models have no class name in common. Export both with the same --labels.")
    log.info("Comparing the %d class(es) that both models know.", len(shared))

    def renumbered(found: Detections, ids: np.ndarray) -> Detections:
        return replace(found, class_id=ids[found.class_id], class_names=shown)[ids[found.class_id] >= 0]

    tables = [np.array([shared.index(name) if name in shared else -1 for name in names], np.int32) for names in labels]
    return [[renumbered(found, ids) for found in side] for side, ids in zip(sides, tables, strict=True)]
