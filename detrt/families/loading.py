"""Loads any model that `detrt export` takes. PyTorch is imported only when one is loaded."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from detrt.core.errors import DetrtError, needs_extra
from detrt.core.manifest import Distilled
from detrt.datasets.labels import has_names, named_by_checkpoint
from detrt.export.saved import FOOTAGE_KEY, TEACHER_KEY
from detrt.export.settings import Choices
from detrt.families import ModelOptions
from detrt.families.names import classify

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel


def load_detector(
    model: Any, weights: str | Path | None = None, allow_pickle: bool = False, **settings: Any
) -> "LoadedModel":
    """`model` is a live model, a name, a path or a function's name. `settings` are those of `ModelOptions`."""
    kind, model = classify(model)
    choices = Choices(ModelOptions(**settings))
    if kind == "ready":
        raise DetrtError(f"{model} is exported already. Give the checkpoint or the name that it came from.")
    if kind == "checkpoint":
        if weights:
            raise DetrtError(f"{model} is a checkpoint already, so it takes no --weights.")
        weights = model
    with needs_extra("export", "Exporting a model"):
        from detrt.families import routing

    loaded = routing.load(kind, model, Path(weights) if weights else None, allow_pickle, choices)
    loaded.trim(choices)
    choices.require_all_used()
    choices.report()
    loaded.assumed = choices.assumed
    loaded.open_settings = choices.open_settings
    loaded.other_models = choices.other_models
    if isinstance(footage := choices.saved.get(FOOTAGE_KEY), list):
        loaded.distilled = Distilled(str(choices.saved.get(TEACHER_KEY)), tuple(map(str, footage)))
    if (weights or kind == "folder") and not has_names(loaded.labels):
        file = Path(weights) if weights else Path(model, "model.safetensors")  # names may lie beside it
        loaded.labels = named_by_checkpoint(loaded.labels, loaded.saved_names, file, loaded.has_background)
    return loaded
