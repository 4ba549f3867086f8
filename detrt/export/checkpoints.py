"""Reads tensors from a file, safely, and loads them into a model, strictly."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from detrt.errors import DetrtError
from detrt.files import require_file


def read_state(path: Path) -> dict[str, Tensor]:
    require_file(path)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DetrtError(
            f"{path} is not a plain state dict, and loading anything else could run code. "
            "Save it with torch.save(model.state_dict(), FILE)."
        ) from error
    except Exception as error:  # each damaged format raises its own kind
        raise DetrtError(f"{path} is truncated or is not a checkpoint. Copy or save it again.") from error
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise DetrtError(f"{path} is not a state dict. Save it with torch.save(model.state_dict(), FILE).")
    return dict(state)


def load_strictly(model: nn.Module, state: Mapping[str, Tensor], source: str, architecture: str) -> None:
    def shapes(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in tensors.items() if "num_batches_tracked" not in name}

    wanted, given = shapes(model.state_dict()), shapes(state)
    faults = [
        *(f"{name} is missing" for name in wanted if name not in given),
        *(f"{name} is unexpected" for name in given if name not in wanted),
        *(f"{name} is {given[name]}, not {shape}" for name, shape in wanted.items() if given.get(name, shape) != shape),
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise DetrtError(
            f"{source} does not fit {architecture}: {'; '.join(faults[:3])}{more}. "
            "Check that it was trained with this architecture."
        )
    model.load_state_dict({name: state[name] for name in wanted}, strict=False)
