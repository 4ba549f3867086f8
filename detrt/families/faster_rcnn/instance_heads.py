"""The heads that make a Faster R-CNN a Mask or Keypoint R-CNN. They read the final boxes, and change none."""

import copy
from collections.abc import Iterable

from torch import nn

from detrt.export.checkpoints import State

_KINDS = ("mask", "keypoint")
_PARTS = ("roi_pool", "head", "predictor")


def _prefixes(*kinds: str) -> tuple[str, ...]:
    return tuple(f"roi_heads.{kind}_{part}." for kind in kinds for part in _PARTS)


def kinds_among(tensor_names: Iterable[str]) -> list[str]:
    """Which of "mask" and "keypoint" a model with these tensors has a head for."""
    names = list(tensor_names)
    return [kind for kind in _KINDS if any(name.startswith(_prefixes(kind)) for name in names)]


def title_of(tensor_names: Iterable[str]) -> str:
    """Such as "Mask R-CNN"."""
    kinds = kinds_among(tensor_names) or ["faster"]
    return " and ".join(kind.title() for kind in kinds) + " R-CNN"


def box_tensors(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.startswith(_prefixes(*_KINDS))}


def have_same_heads(state: State, other: State) -> bool:
    def shapes(tensors: State) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensors[name].shape) for name in tensors.keys() - box_tensors(tensors).keys()}

    return shapes(state) == shapes(other)


def boxes_only(heads: nn.Module) -> nn.Module:
    """torchvision's `RoIHeads` without these heads. It shares its other parts with `heads`, which is not changed."""
    result = copy.copy(heads)
    result._modules = dict(heads._modules)
    for kind in _KINDS:
        for part in _PARTS:
            setattr(result, f"{kind}_{part}", None)
    return result
