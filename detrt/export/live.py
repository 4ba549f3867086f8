"""Finds the detector in the user's live model, and calls that model as its owner would."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from detrt.core.errors import DetrtError
from detrt.export.detr import Detr
from detrt.export.identify import identify
from detrt.export.settings import Choices

log = logging.getLogger(__name__)

# Attributes that later releases of torchvision added, with the values that keep the earlier behaviour.
_ADDED_LATER: dict[type, dict[str, Any]] = {
    GeneralizedRCNNTransform: {"fixed_size": None, "size_divisible": 32, "_skip_resize": False},
    RegionProposalNetwork: {"score_thresh": 0.0},
    MultiScaleRoIAlign: {"canonical_scale": 224, "canonical_level": 4},
    FrozenBatchNorm2d: {"eps": 0.0},
}


def bring_up_to_date(model: nn.Module) -> None:
    """Completes a model that an earlier torchvision pickled."""
    for part in model.modules():
        for kind, attributes in _ADDED_LATER.items():
            if isinstance(part, kind):
                vars(part).update(attributes | vars(part))
        if isinstance(part, AnchorGenerator) and part.cell_anchors is None:
            part.cell_anchors = AnchorGenerator(part.sizes, part.aspect_ratios).cell_anchors


def unwrapped(model: Any) -> nn.Module:
    """Out of PyTorch's own wrappers, which change no result."""
    if not isinstance(model, nn.Module):
        raise DetrtError(f"Cannot export a {type(model).__name__}. Pass a PyTorch model, a name or a file's path.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in dict(model.named_children()) else model


def detector_in(model: nn.Module) -> nn.Module:
    identify(model.state_dict(), type(model).__name__)  # a relative may hold a plain detector inside it
    heads = {"class_labels_classifier", "class_embed", "bbox_attention"}
    inside = (
        part for part in model.modules() if isinstance(part, FasterRCNN) or heads & dict(part.named_children()).keys()
    )
    detector = next(inside, model)
    if any(isinstance(part, torch.jit.ScriptModule) for part in detector.modules()):
        raise DetrtError(
            "The model is TorchScript, which hides its settings. Pass the model that was scripted, "
            "or export its weights: torch.save(model.state_dict(), FILE)"
        )
    return detector


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Each part gets its own mode back afterwards."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def for_model(pixels: Tensor, model: nn.Module) -> Tensor:
    """A copy on the model's device, in its precision."""
    return pixels.to(next(model.parameters()), copy=True)


def note_unchecked_wrapper(model: nn.Module, choices: Choices) -> None:
    """For a model whose own call cannot be made or read. One that has no `forward` has no steps to miss."""
    if "forward" in vars(model) or type(model).forward is not nn.Module.forward:
        name = type(model).__name__
        log.warning("detrt cannot call the %s, or read its result, so whatever its forward adds is left out.", name)
        choices.assumed[f"{name}.forward"] = "adds nothing"


def refuse_own_steps(model: nn.Module, evidence: str) -> DetrtError:
    return DetrtError(
        f"The {type(model).__name__} has steps of its own that detrt cannot reproduce: {evidence}. Look for a "
        "wrapper, a hook or a replaced method, and pass the detector without it."
    )


def detr_settings(model: nn.Module) -> dict[str, Any]:
    """What the original repository's DETR, which has no configuration, shows in its layers."""
    settings: dict[str, Any] = {"dilation": any(getattr(part, "dilation", None) == (2, 2) for part in model.modules())}
    if attention := next((part for part in model.modules() if isinstance(part, nn.MultiheadAttention)), None):
        settings["nheads"] = attention.num_heads
    return settings


def _call_detr(model: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor] | None:
    """Its logits and boxes, in transformers' form or the original's."""
    pixels = for_model(pixels, model)
    mask = torch.ones_like(pixels[:, 0], dtype=torch.long)
    for arguments in (pixels,), (pixels, mask):
        try:
            result = model(*arguments)
            return result["logits" if "logits" in result else "pred_logits"], result["pred_boxes"]
        except Exception as error:  # the user's own code, with a signature or a result of its own
            log.debug("Calling the %s: %r", type(model).__name__, error)
    return None


def require_same_detr(model: nn.Module, ours: Detr, took_bgr: bool, choices: Choices) -> None:
    """Compares every query's scores and box, so the frame need not show anything."""
    pixels = torch.randn(1, 3, 128, 160, generator=torch.Generator().manual_seed(0))
    with evaluating(model), evaluating(ours):
        result = _call_detr(model, pixels.flip(1) if took_bgr else pixels)
        logits, boxes = ours.predict(pixels, torch.tensor([[160, 128]]))
    if result is None:
        note_unchecked_wrapper(model, choices)
        return
    parameter = next(model.parameters())
    tolerance = 1e-3 if parameter.is_cpu and parameter.dtype == torch.float32 else 0.05
    own_logits, own_boxes = (tensor.float().cpu() for tensor in result)
    for own, expected in (own_logits.softmax(-1), logits.softmax(-1)), (ours.as_cxcywh(own_boxes), boxes):
        if own.shape != expected.shape or not torch.allclose(own, expected, atol=tolerance):
            raise refuse_own_steps(model, "its scores or boxes are not those of a plain DETR with its weights")
