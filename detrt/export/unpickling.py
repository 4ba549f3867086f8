"""Loads what `torch.save` wrote, without running any code from it."""

import argparse
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

_PICKLES_IN_OLD_FORMAT = 4  # a magic number, a version, the system's description, and then the content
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


def _foreign_names(path: Path) -> set[str]:
    """The classes and functions that the file names, and that the safe loader does not know."""
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            return set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        from torch._weights_only_unpickler import get_globals_in_pkl  # the public one refuses the format before 1.6

        names = {name for _ in range(_PICKLES_IN_OLD_FORMAT) for name in get_globals_in_pkl(file)}
    return {name for name in names if not name.startswith(("torch.", "collections.OrderedDict"))}


def load_safely(path: Path) -> Any:
    stand_ins = [(_stand_in(name), name) for name in _foreign_names(path) - {"argparse.Namespace"}]
    with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
        return torch.load(path, map_location="cpu", weights_only=True)
