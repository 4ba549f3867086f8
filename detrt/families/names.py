"""What MODEL may be. No PyTorch here."""

import re
from pathlib import Path
from typing import Any, Literal

from detrt.core.canvas import ResizeRule
from detrt.core.errors import DetrtError

Kind = Literal["ready", "torchvision", "hub", "folder", "checkpoint", "factory", "live"]

# Each name's architecture and resize rule.
TORCHVISION = {
    "fasterrcnn_resnet50_fpn": ("Faster R-CNN ResNet-50 FPN", ResizeRule("torchvision")),
    "fasterrcnn_resnet50_fpn_v2": ("Faster R-CNN ResNet-50 FPN v2", ResizeRule("torchvision")),
    "fasterrcnn_mobilenet_v3_large_fpn": ("Faster R-CNN MobileNetV3-Large FPN", ResizeRule("torchvision")),
    "fasterrcnn_mobilenet_v3_large_320_fpn": (
        "Faster R-CNN MobileNetV3-Large FPN",
        ResizeRule("torchvision", 320, 640),
    ),
}
HUB_ALIASES = (
    "detr-resnet-50",
    "detr-resnet-101",
    "detr-resnet-50-dc5",
    "detr-resnet-101-dc5",
    "detr-resnet-50-panoptic",
)
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".tar")


def classify(model: Any) -> tuple[Kind, Any]:
    """The kind of `model`, and its full name. "ready" is an ONNX file or an engine."""
    if not isinstance(model, str | Path):
        return "live", model
    text, path = str(model), Path(model)
    if path.suffix.lower() in (".onnx", ".engine"):
        return "ready", text
    if (path / "config.json").is_file():
        return "folder", str(path.resolve())
    if text in TORCHVISION:
        return "torchvision", text
    if text in HUB_ALIASES:
        return "hub", f"facebook/{text}"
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
    raise DetrtError(
        f"{text} is not a file or a model name. The names are {', '.join([*HUB_ALIASES, *TORCHVISION])}, "
        "and the Hub ids of DETR models."
    )
