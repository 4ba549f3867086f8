"""The dictionary that `inspect` returns, and its parts."""

from typing import Any, TypedDict


class StageWork(TypedDict):
    """The multiply-adds of one stage of a model, for one frame."""

    stage: str
    multiply_adds: int
    int8: int  # how many of them are INT8


class AnchorShapes(TypedDict):
    """The anchors of one level."""

    stride: int
    sides: list[list[float]]  # each shape's width and height, in canvas pixels


class GroupCoverage(TypedDict):
    """How well some labelled boxes are covered, each by its best anchor."""

    boxes: int
    median_iou: float
    over_70: float  # the share with an IoU of 0.7 or more
    over_50: float
    over_30: float


class AnchorCoverage(TypedDict):
    """How well anchors cover a data set's boxes. A size is the square root of an area, in canvas pixels."""

    all: GroupCoverage
    by_size: dict[str, GroupCoverage]
    by_class: dict[str, GroupCoverage]
    best_level: list[int]  # for how many boxes each level has the best anchor
    sizes: list[float]  # the 5th, 50th and 95th percentiles
    aspect_ratios: list[float]  # the same, of height over width


class EngineSummary(TypedDict):
    """How an engine was built."""

    precision: str
    library: str
    version: str
    capability: int
    plugins: dict[str, str]  # name to version
    checked: bool


class _OptionalFindings(TypedDict, total=False):
    engine: EngineSummary
    stages: list[StageWork]  # these need the ONNX file
    plugins: list[str]
    anchors: list[AnchorShapes]  # if the model has any
    coverage: AnchorCoverage  # with `data`
    pictures: dict[str, str]  # with an image: each file, by the picture's name
    box: dict[str, str]  # what each step made of `box`


class InspectResult(_OptionalFindings):
    """What `detrt inspect --json` writes.

    Example:
        print(inspect("model.onnx")["classes"])
    """

    model: str
    manifest: dict[str, Any]
    classes: dict[str, str]  # by id
