"""Models by name, with their published weights or the user's."""

import re
from pathlib import Path

import torchvision
from torchvision.models.detection import FasterRCNN

from detrt.errors import DetrtError
from detrt.export import hub
from detrt.export.checkpoints import load_strictly, read_state
from detrt.export.detr import Detr, DetrConfig
from detrt.export.families import DetrFamily, FasterRCNNFamily

_HUB_PREFIXES = {
    r"^model\.backbone\.conv_encoder\.model\.": "backbone.",
    r"^model\.decoder\.layernorm\.": "decoder_norm.",
    r"^model\.(encoder|decoder)\.layers\.": r"\1.",
    r"^model\.": "",
    r"^bbox_predictor\.layers\.": "bbox_predictor.",
}
_DETR_SETTINGS = {"model_type": "detr", "position_embedding_type": "sine", "activation_function": "relu"}


def load_faster_rcnn(name: str, weights: Path | None) -> FasterRCNNFamily:
    if weights is None:
        published = torchvision.models.get_model_weights(name).DEFAULT
        try:
            model: FasterRCNN = torchvision.models.get_model(name, weights=published)
        except OSError as error:
            raise DetrtError(
                f"Cannot download torchvision's weights for {name}: {error}. Fetch {published.url} on another "
                f"machine, and pass it on: detrt export {name} --weights FILE -o model.onnx"
            ) from error
        return FasterRCNNFamily(model, name, published.meta["categories"])
    state = read_state(weights)
    classes = len(state.get("roi_heads.box_predictor.cls_score.weight", range(2)))
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    load_strictly(model, state, str(weights), name)
    return FasterRCNNFamily(model, f"{name} ({weights.name})")


def load_detr(repo: str, weights: Path | None) -> DetrFamily:
    settings = hub.read_json(repo, "config.json")
    for key, supported in _DETR_SETTINGS.items():
        if settings.get(key) != supported:
            raise DetrtError(f"{repo} has {key} {settings.get(key)!r}. detrt supports only {supported!r}.")
    processor = hub.read_json(repo, "preprocessor_config.json")
    path = weights or hub.fetch(repo, "model.safetensors") or hub.fetch(repo, "pytorch_model.bin")
    if path is None:
        raise DetrtError(f"{repo} holds no PyTorch weights. Pass them with --weights.")
    state = read_state(path)
    for pattern, replacement in _HUB_PREFIXES.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    config = DetrConfig(
        classes=len(state.get("class_labels_classifier.weight", range(2))) - 1,
        backbone=settings.get("backbone") or "resnet50",
        dilation=settings.get("dilation", False),
        queries=settings["num_queries"],
        width=settings["d_model"],
        heads=settings["encoder_attention_heads"],
        hidden=settings["encoder_ffn_dim"],
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        mean=tuple(processor.get("image_mean", DetrConfig.mean)),
        std=tuple(processor.get("image_std", DetrConfig.std)),
    )
    model = Detr(config)
    load_strictly(model, state, str(weights or repo), repo)
    rule = hub.resize_rule(processor)
    if weights:
        return DetrFamily(model, f"{repo} ({weights.name})", rule)
    names = settings.get("id2label", {})
    return DetrFamily(model, repo, rule, [names.get(str(i), f"class_{i}") for i in range(config.classes)])
