"""The options of running a model, which several verbs share."""

from typing import Annotated

from detrt.core.canvas import Size
from detrt.core.options import Option, between, one_of, parse_size
from detrt.core.precisions import PRECISIONS

DEFAULT_CONF = 0.5
CONFIDENCE = between(0, 1)

BackendName = Annotated[
    str | None, Option("tensorrt|cpu", "Default: TensorRT if it works, else the CPU.", one_of("tensorrt", "cpu"))
]
PrecisionName = Annotated[
    str | None,
    Option(
        "fp32|fp16|int8",
        "Of the weighted layers. Default: int8 if calibrated, else fp16 on a GPU; a safer one if that fails.",
        one_of(*PRECISIONS),
    ),
]
NamedSize = Annotated[
    Size | None, Option("WxH", "The canvas of a named model. Default: as the frames need.", parse=parse_size)
]
