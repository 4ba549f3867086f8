"""What MODEL may be: a file, one of our names, or a Hub id."""

import re
from pathlib import Path

from detrt.errors import DetrtError

TORCHVISION = ("fasterrcnn_resnet50_fpn",)
HUB_ALIASES = {"detr-resnet-50": "facebook/detr-resnet-50"}
MODEL_SUFFIXES = (".onnx", ".engine")
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")


def is_model_file(model: str | Path) -> bool:
    return Path(model).suffix.lower() in MODEL_SUFFIXES


def canonical_name(model: str) -> str:
    """A torchvision name or a Hub id."""
    path = Path(model)
    if model in TORCHVISION or model in HUB_ALIASES:
        return HUB_ALIASES.get(model, model)
    if path.suffix.lower() in _CHECKPOINT_SUFFIXES:
        raise DetrtError(
            f"{model} is a checkpoint. Export it under its architecture's name: "
            f"detrt export {TORCHVISION[0]} --weights {model} -o model.onnx"
        )
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not path.exists() and not is_model_file(model):
        return model
    raise DetrtError(
        f"{model} is not a model name. Give {', '.join([*HUB_ALIASES, *TORCHVISION])} or a DETR's Hub id; "
        "run also takes an .onnx or .engine file."
    )
