"""Checkpoints that `export` reads with no flags: the weights, and every setting that they do not hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detrt.core.errors import DetrtError
from detrt.core.files import atomic
from detrt.export.backbones import batch_norms
from detrt.export.loaded import LoadedModel
from detrt.export.saved import FOOTAGE_KEY, LABELS_KEY, STRETCH_KEY, TEACHER_KEY


def configuration_of(loaded: LoadedModel) -> dict[str, Any]:
    """The settings to save, under the names that docs/checkpoints.md lists."""
    norms = batch_norms(loaded.model)
    shared = {
        LABELS_KEY: list(loaded.labels),
        "min_size": loaded.resize.short_side,
        "max_size": loaded.resize.long_side,
        "image_mean": loaded.mean,
        "image_std": loaded.std,
        "bn_eps": norms[0].eps if norms else 1e-5,
    }
    if loaded.resize.stretch:
        shared[STRETCH_KEY] = loaded.resize.stretch
    if loaded.distilled:
        shared[TEACHER_KEY] = loaded.distilled.teacher
        shared[FOOTAGE_KEY] = list(loaded.distilled.footage)
    return shared | loaded.own_settings(shared)


def save(path: Path, model: nn.Module, configuration: Mapping[str, Any], **more: Any) -> None:
    state = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    try:
        with atomic(path) as draft, draft.open("wb") as file:
            torch.save({"model": state, "config": dict(configuration), **more}, file)
    except RuntimeError as error:  # PyTorch's writer fails again as it closes, which hides the cause
        cause = error.__context__
        if not isinstance(cause, OSError):
            raise
        raise DetrtError(f"Cannot write {path}: {cause.strerror}. Make room, and run it again.") from error
