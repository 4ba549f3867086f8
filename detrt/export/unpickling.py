"""Loads what `torch.save` wrote, without running any code from it."""

import argparse
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from detrt.export.old_format import load_old_format

_PLAIN_CONTAINERS = {"dict|cfgnode": OrderedDict, "list|deque": list, "namespace": argparse.Namespace}  # by name


class Inert:
    """Stands in for each class or function that a checkpoint names and PyTorch does not vouch for."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        """Its attributes are kept as data, since settings are often saved as objects."""
        if isinstance(state, dict):
            self.__dict__.update({name: value for name, value in state.items() if not str(name).startswith("__")})


def _stand_in(name: str) -> type:
    """The safe loader fills only plain containers, so Lightning's dictionary and its kin become plain ones."""
    for ending, plain in _PLAIN_CONTAINERS.items():
        if re.search(f"({ending})$", name.lower()):
            return type("Plain", (), {"__new__": lambda *_, plain=plain: plain()})
    return Inert


def load_safely(path: Path) -> Any:
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"PK"):
            return load_old_format(file, _stand_in)
    foreign_names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - {"argparse.Namespace"}
    stand_ins = [(_stand_in(name), name) for name in foreign_names]
    with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
        return torch.load(path, map_location="cpu", weights_only=True)
