"""What every family needs to take the user's live model, and to call it as its owner would."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from detrt.core.errors import DetrtError
from detrt.core.manifest import UNREAD_CALL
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


def settle_pruning(model: nn.Module) -> None:
    """Applies the masks of `torch.nn.utils.prune` for good, which leaves plain layers."""
    for part in model.modules():
        for hook in list(part._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(part, hook._tensor_name)


def plain_copy(model: nn.Module) -> nn.Module:
    """A deep copy, with any pruning settled."""
    attributes = (value for part in model.modules() for value in vars(part).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    copies = {id(tensor): tensor.detach().clone() for tensor in computed}  # PyTorch refuses to copy these itself
    try:
        result = copy.deepcopy(model, copies)
    except Exception as error:  # whatever the user's own attributes raise
        raise DetrtError(
            f"The {type(model).__name__} cannot be copied ({error}). "
            "Export its weights: torch.save(model.state_dict(), FILE)"
        ) from error
    settle_pruning(result)
    return result


@contextmanager
def noting_calls(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Gives a list, to which each part of `model` is added when it is called."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for part in model.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda module, _: called.append(module)))
        yield called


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
        log.warning("detrt cannot follow a call of the %s through the detector, so what it adds is left out.", name)
        choices.assumed[name + UNREAD_CALL] = "adds nothing"


def refuse_own_steps(model: nn.Module, evidence: str) -> DetrtError:
    return DetrtError(
        f"The {type(model).__name__} has steps of its own that detrt cannot reproduce: {evidence}. Look for a "
        "wrapper, a hook or a replaced method, and pass the detector without it."
    )


def call_as_detr(model: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor] | None:
    """The model's logits and boxes, if it takes and gives them in transformers' form or the original's."""
    pixels = for_model(pixels, model)
    mask = torch.ones_like(pixels[:, 0], dtype=torch.long)
    for arguments in ([pixels], [pixels, mask]):
        try:
            result = model(*arguments)
            return result["logits" if "logits" in result else "pred_logits"], result["pred_boxes"]
        except Exception as error:  # the user's own code, with a signature or a result of its own
            log.debug("Calling the %s: %r", type(model).__name__, error)
    return None
