"""The options of INT8 calibration."""

from dataclasses import dataclass
from typing import Annotated

from detrt.core.errors import DetrtError
from detrt.core.options import File, Option, Options, one_of, positive
from detrt.datasets.options import Images, SamplingOptions

TARGETS = ("tensorrt", "cpu")
DEFAULT_METHOD = "percentile"

TargetAtHand = Annotated[
    str | None,
    Option(
        "tensorrt|cpu",
        "The back end that will run it. Default: this machine's.",
        one_of(*TARGETS),
        flags=("--for",),
    ),
]


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    target: Annotated[
        str, Option("tensorrt|cpu", "The back end that will run the INT8 model.", one_of(*TARGETS), flags=("--for",))
    ] = "tensorrt"


@dataclass(frozen=True, kw_only=True)
class VerdictOptions(Options):
    max_drop: Annotated[float, Option("AP", "Refuse a result that clearly loses more than this.", positive())] = 1.0


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(SamplingOptions, VerdictOptions):
    method: Annotated[
        str, Option("percentile|mse|entropy", "How ranges are chosen.", one_of("percentile", "mse", "entropy"))
    ] = DEFAULT_METHOD
    int8_share: Annotated[float, Option("X", "The least share of the multiply-adds in INT8.", positive(1))] = 0.8
    data: Annotated[File | None, Option("FILE", "A COCO instances file, to judge the loss by AP itself.")] = None
    images: Images = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.images and not self.data:
            raise DetrtError("--images names the images of --data. Add that.")
