"""What MODEL may be. No PyTorch here."""

import re
from pathlib import Path
from typing import Any, Literal

from detrt.core.errors import DetrtError
from detrt.families import FAMILIES

ModelKind = Literal["ready", "torchvision", "hub", "folder", "checkpoint", "factory", "live"]

TORCHVISION = {name: model for family in FAMILIES for name, model in family.torchvision_models.items()}
HUB_ALIASES = {alias: hub_id for family in FAMILIES for alias, hub_id in family.hub_aliases.items()}

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".tar")


def classify(model: Any) -> tuple[ModelKind, Any]:
    """The kind of `model`, and its full name. "ready" is an ONNX file or an engine."""
    if not isinstance(model, str | Path):
        return "live", model
    text = str(model)
    path = Path(model)
    if path.suffix.lower() in (".onnx", ".engine"):
        return "ready", text
    if (path / "config.json").is_file():
        return "folder", str(path.resolve())
    if text in TORCHVISION:
        return "torchvision", text
    if text in HUB_ALIASES:
        return "hub", HUB_ALIASES[text]
    if path.is_file() or path.suffix.lower() in _CHECKPOINT_SUFFIXES:
        return "checkpoint", text
    if path.is_dir():
        raise DetrtError(
            f"{text} has no config.json. Give the folder that save_pretrained wrote, or a checkpoint file."
        )
    if re.fullmatch(r"([\w.]+|.+\.py):\w+", text):
        return "factory", text
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text):
        return "hub", text
    on_the_hub = " and ".join(family.title for family in FAMILIES if family.model_types)
    raise DetrtError(
        f"{text} is not a file or a model name. The names are {', '.join([*HUB_ALIASES, *TORCHVISION])}, "
        f"and the Hub ids of {on_the_hub} models."
    )
