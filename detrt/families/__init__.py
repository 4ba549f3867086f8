"""The families of models. Each is one folder, and nothing outside this one asks which family it has."""

from dataclasses import dataclass

from detrt.export.options import SharedModelOptions
from detrt.families.detr.options import DetrOptions
from detrt.families.faster_rcnn.options import FasterRCNNOptions


@dataclass(frozen=True, kw_only=True)
class ModelOptions(SharedModelOptions, FasterRCNNOptions, DetrOptions):
    """Those of every family. A model refuses the ones that are not its own."""
