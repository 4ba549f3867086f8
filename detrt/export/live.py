"""What every family needs to take the user's live model, and to call it as its owner would."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from detrt.core.errors import DetrtError
from detrt.export.settings import Choices

log = logging.getLogger(__name__)


def unwrapped(model: Any) -> nn.Module:
    """The model inside PyTorch's own wrappers, which change no result."""
    if not isinstance(model, nn.Module):
        raise DetrtError(f"Cannot export a {type(model).__name__}. Pass a PyTorch model, a name or a file's path.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    is_compiled = "_orig_mod" in dict(model.named_children())
    return unwrapped(model._orig_mod) if is_compiled else model


def refuse_torchscript(model: nn.Module) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise DetrtError(
            "The model is TorchScript, which hides its settings. Pass the model that was scripted, "
            "or export its weights: torch.save(model.state_dict(), FILE)"
        )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Each part gets its own mode back afterwards."""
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
    """Records the assumption that a model which cannot be called, or understood, adds no steps of its own."""
    has_forward = "forward" in vars(model) or type(model).forward is not nn.Module.forward
    if has_forward:
        name = type(model).__name__
        log.warning("detrt cannot call the %s, or read its result, so whatever its forward adds is left out.", name)
        choices.assumed[f"{name}.forward"] = "adds nothing"


def refuse_own_steps(model: nn.Module, evidence: str) -> DetrtError:
    return DetrtError(
        f"The {type(model).__name__} has steps of its own that detrt cannot reproduce: {evidence}. Look for a "
        "wrapper, a hook or a replaced method, and pass the detector without it."
    )
