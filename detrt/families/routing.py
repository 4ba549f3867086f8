"""Takes each kind of MODEL to the loader of its family."""

import json
import logging
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch
import torchvision

from detrt.core.errors import DetrtError
from detrt.export import hub, live
from detrt.export.checkpoints import Checkpoint, read_checkpoint
from detrt.export.factories import call_factory
from detrt.export.loaded import LoadedModel
from detrt.export.naming import coco_labels
from detrt.export.saved import LABELS_KEY, OWN_ARCHITECTURE_KEY, names_in, settings_in
from detrt.export.settings import Choices
from detrt.families import FAMILIES
from detrt.families.family import Family
from detrt.families.identify import family_of_model_type, family_of_tensors, unsupported
from detrt.families.loader import Loader
from detrt.families.names import TORCHVISION, ModelKind

log = logging.getLogger(__name__)

# A checkpoint is searched before its family is known.
_SAVED_ARGUMENTS = [pattern for family in FAMILIES for pattern in family.saved_arguments]
_LANDMARKS = "|".join(family.landmarks for family in FAMILIES)


def load(kind: ModelKind, model: Any, weights: Path | None, allow_pickle: bool, choices: Choices) -> LoadedModel:
    """If `model` is a checkpoint, it is `weights` too."""
    if weights is None:
        source = Path(model).name if kind == "folder" else str(model)
        return _route(kind, model, None, source, choices)
    checkpoint = read_checkpoint(weights, choices, _SAVED_ARGUMENTS, _LANDMARKS, allow_pickle=allow_pickle)
    _add_neighbouring_configuration(checkpoint, weights, choices)
    loaded = _route(kind, model, checkpoint, weights.name, choices)
    loaded.take_labels(dict(enumerate(choices.saved.get(LABELS_KEY, ()))))
    loaded.saved_names = checkpoint.names
    return loaded


def _loader(family: Family, source: str, choices: Choices) -> Loader:
    return family.loader.load()(family, source, choices)


def _another_model(source: str, found: str, expected: str) -> DetrtError:
    return DetrtError(f"{source} is a {found}, not a {expected}. Export it alone: detrt export FILE -o model.onnx")


def _require_family(checkpoint: Checkpoint, expected: Family, source: str) -> None:
    found = family_of_tensors(checkpoint.state, source)
    if found is not expected:
        raise _another_model(source, found.title, expected.title)


def _add_neighbouring_configuration(checkpoint: Checkpoint, path: Path, choices: Choices) -> None:
    """Adds what a config.json beside the checkpoint says, where the checkpoint does not say otherwise."""
    neighbour = path.with_name("config.json")
    if LABELS_KEY in checkpoint.saved or not neighbour.is_file():
        return
    try:
        content = json.loads(neighbour.read_bytes())
    except ValueError as error:
        log.warning("%s is not valid JSON (%s), so no settings are read from it.", neighbour, error)
        return

    model_type = content.get("model_type") if isinstance(content, dict) else None
    family = family_of_model_type(model_type) if model_type else None
    settings = settings_in(content, _SAVED_ARGUMENTS)
    names = names_in(content, neighbour.name)
    if family:
        loader = _loader(family, path.name, choices)
        if loader.is_saved_by_transformers(checkpoint.state):
            settings |= loader.settings_of(hub.read_configuration(path.parent))
        elif "transformers_version" in content or not family.recognises(checkpoint.state):
            log.warning("%s describes another model than %s, so nothing is read from it.", neighbour, path.name)
            return
        if names and _has_other_weights(path):
            log.warning("%s is that of other weights, so its class names are not given to %s.", neighbour, path.name)
            names = {}
    checkpoint.saved = settings | checkpoint.saved
    checkpoint.names |= names


def _has_other_weights(checkpoint: Path) -> bool:
    """Whether it lies in a folder that transformers saved, and is not the model that was saved there."""
    has_own = any(checkpoint.with_name(name).is_file() for name in hub.WEIGHTS_FILES)
    return has_own and checkpoint.name not in hub.WEIGHTS_FILES


def _route(kind: ModelKind, model: Any, checkpoint: Checkpoint | None, source: str, choices: Choices) -> LoadedModel:
    if checkpoint:
        # A fine-tuned checkpoint knows its size better than MODEL does.
        is_complete = LABELS_KEY in checkpoint.saved and OWN_ARCHITECTURE_KEY not in checkpoint.saved
        if kind == "checkpoint" or is_complete:
            return _from_checkpoint(checkpoint, source, choices)
    if kind == "torchvision":
        if checkpoint:
            return _as_torchvision_model(model, checkpoint, source, choices)
        return _from_torchvision(model, choices)
    if kind in ("hub", "folder"):
        return _from_pretrained(Path(model) if kind == "folder" else model, checkpoint, source, choices)
    if kind == "factory":
        classes = _count_classes(checkpoint, source, choices) if checkpoint else None
        model = live.unwrapped(call_factory(model, classes)).eval()
    elif checkpoint:
        model = live.plain_copy(live.unwrapped(model))  # the caller's keeps its weights
    return _from_live(model, checkpoint, source if checkpoint else None, choices)


def _count_classes(checkpoint: Checkpoint, source: str, choices: Choices) -> int | None:
    loader = _loader(family_of_tensors(checkpoint.state, source), source, choices)
    return loader.count_classes(loader.own_tensors(checkpoint.state))


def _from_checkpoint(checkpoint: Checkpoint, source: str, choices: Choices) -> LoadedModel:
    if checkpoint.model is None and OWN_ARCHITECTURE_KEY in checkpoint.saved:
        raise DetrtError(
            f"{source} was fine-tuned from an architecture of your own. Give the function that builds it: "
            f"detrt export package.module:function --weights {source}"
        )
    loader = _loader(family_of_tensors(checkpoint.state, source), source, choices)
    if checkpoint.model is None:
        return loader.from_checkpoint(checkpoint)
    loader.complete_pickled(checkpoint.model)
    return _from_live(checkpoint.model.eval(), None, source, choices)


def _as_torchvision_model(name: str, checkpoint: Checkpoint, source: str, choices: Choices) -> LoadedModel:
    """The user's weights, which must have the architecture that `name` has."""
    checkpoint.saved["model"] = name
    loaded = _from_checkpoint(checkpoint, source, choices)
    expected = TORCHVISION[name].architecture
    if loaded.architecture and loaded.architecture != expected:
        raise _another_model(source, loaded.architecture, expected)
    return loaded


def _from_torchvision(name: str, choices: Choices) -> LoadedModel:
    """With its published weights."""
    published = torchvision.models.get_model_weights(name).DEFAULT
    labels = coco_labels()[: len(published.meta["categories"])]  # Keypoint R-CNN has only the first, person
    try:
        if not Path(torch.hub.get_dir(), "checkpoints", Path(published.url).name).exists():
            urlopen(published.url, timeout=10).close()  # the download itself would wait without limit
        model = torchvision.models.get_model(name, weights=published)
    except OSError as error:
        naming = " --labels coco" if labels == coco_labels() else ""
        raise DetrtError(
            f"Cannot download torchvision's weights for {name}: {error}. Fetch {published.url} on another "
            f"machine, and pass it on: detrt export {name} --weights FILE{naming} -o model.onnx"
        ) from error
    choices.is_published = True
    loaded = _from_live(model, None, name, choices)
    loaded.labels = labels
    return loaded


def _from_pretrained(repo: str | Path, checkpoint: Checkpoint | None, source: str, choices: Choices) -> LoadedModel:
    configuration = hub.read_configuration(repo)
    model_type = configuration.get("model_type", "")
    family = family_of_model_type(model_type)
    if family is None:
        raise unsupported(source, f"a {model_type} model")
    loader = _loader(family, source, choices)
    choices.learn(loader.settings_of(configuration))
    if checkpoint:  # other weights may have another head, so the configuration's labels are not theirs
        _require_family(checkpoint, family, source)
        return _from_checkpoint(checkpoint, source, choices)
    choices.is_published = repo in family.hub_aliases.values()
    loaded = loader.from_pretrained(repo)
    loaded.take_labels(configuration.get("id2label"))
    loaded.saved_names = names_in(configuration, "config.json")
    return loaded


def _from_live(model: Any, weights: Checkpoint | None, source: str | None, choices: Choices) -> LoadedModel:
    """Without a `source`, the model is called after its detector's class."""
    model = live.unwrapped(model)
    class_name = type(model).__name__
    family = family_of_tensors(model.state_dict(), class_name)  # a relative may hold a plain detector inside it
    loader = _loader(family, class_name, choices)
    detector = loader.find_detector(model, gets_weights=weights is not None)
    live.refuse_torchscript(detector)
    loader.source = source or type(detector).__name__
    if weights:
        _require_family(weights, family, loader.source)
    return loader.from_live(model, detector, weights)
