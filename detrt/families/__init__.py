"""The families of models. Each is one folder, and nothing outside this one asks which family it has."""

from dataclasses import dataclass, make_dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from detrt.export.options import SharedModelOptions
from detrt.families.family import Family

_FOLDERS = ("faster_rcnn", "detr", "hub")

FAMILIES: tuple[Family, ...] = tuple(import_module(f"{__name__}.{folder}").FAMILY for folder in _FOLDERS)

if TYPE_CHECKING:  # a type checker cannot follow computed base classes
    from detrt.families.detr.options import DetrOptions
    from detrt.families.faster_rcnn.options import FasterRCNNOptions

    @dataclass(frozen=True, kw_only=True)
    class ModelOptions(SharedModelOptions, FasterRCNNOptions, DetrOptions):
        """The shared options and those of every family. A model refuses those of the other families."""

else:
    _groups = (SharedModelOptions, *(family.options for family in FAMILIES if family.options))
    ModelOptions = make_dataclass("ModelOptions", [], bases=_groups, frozen=True, kw_only=True)
