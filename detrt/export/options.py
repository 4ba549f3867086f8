"""The options of exporting that every family shares. Each family adds its own. No PyTorch here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from detrt.core.canvas import MAX_CANVAS_SIDE, STRIDE, Size
from detrt.core.errors import DetrtError
from detrt.core.operators import MAX_BATCH, MAX_TOP_K
from detrt.core.options import Allowed, File, Option, Options, between, numbers, one_of, parse_numbers, parse_size

UP_TO_TOP_K = between(1, MAX_TOP_K, "TensorRT's limit")

_SIDE = between(STRIDE, MAX_CANVAS_SIDE)
_SIDES = numbers(2, _SIDE, "Give a width and a height.")
_SIDES_OR_NONE = Allowed(lambda value: value is False or _SIDES.accepts(value), _SIDES.cure)


def _per_channel(allowed: Allowed) -> Allowed:
    three = numbers(3, allowed, "Give three numbers (red, green, blue), or one for every channel.")
    one = numbers(1, allowed, "")
    return Allowed(lambda value: three.accepts(value) or one.accepts(value), three.cure)


def _parse_stretch(text: str) -> Size | bool:
    return False if text == "none" else parse_size(text)


def _size_of_source(text: str) -> Size:
    from detrt.video.sources import Source

    return Source.parse(text).frame_size()


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Options):
    weights: Annotated[File | None, Option("FILE", "Your checkpoint, for a named or self-built model.")] = None
    labels: Annotated[
        Sequence[str] | Mapping[int, str] | File | None,
        Option("FILE", "Class names: one per line, or COCO JSON; or the word coco."),
    ] = None
    allow_pickle: Annotated[bool, Option("", "Load a pickled model, which runs the code in it.")] = False


@dataclass(frozen=True, kw_only=True)
class CanvasOptions(Options):
    size: Annotated[
        Size | None, Option("WxH", "The canvas. Default: one that holds any landscape frame.", parse=parse_size)
    ] = None
    like: Annotated[
        Size | None, Option("SOURCE", "Fit the canvas to this image, video or camera.", parse=_size_of_source)
    ] = None
    batch: Annotated[int, Option("N", "Frames per inference.", between(1, MAX_BATCH))] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size and self.like:
            raise DetrtError("Give the canvas with --size or with --like, not both.")


@dataclass(frozen=True, kw_only=True)
class SharedModelOptions(Options):
    """What a checkpoint's tensors do not say. None leaves each to the model, its saved settings or the standard."""

    weights_key: Annotated[str | None, Option("KEY", "Which of several models in the file. Default: the EMA.")] = None
    short_side: Annotated[int | None, Option("N", "Scale frames to this short side.", _SIDE)] = None
    long_side: Annotated[int | None, Option("N", "The limit on the long side. Default: in proportion.", _SIDE)] = None
    stretch: Annotated[
        Size | Literal[False] | None,
        Option("WxH|none", "Stretch every frame to this size, as in training.", _SIDES_OR_NONE, _parse_stretch),
    ] = None
    normalise: Annotated[
        str | None, Option("once|twice|none", "How often training normalised a frame.", one_of("once", "twice", "none"))
    ] = None
    pixel_range: Annotated[int | None, Option("1|255", "The value of white before normalising.", one_of(1, 255))] = None
    channel_order: Annotated[
        str | None, Option("rgb|bgr", "The order of the colours in training.", one_of("rgb", "bgr"))
    ] = None
    mean: Annotated[
        Sequence[float] | None,
        Option(
            "R,G,B",
            "The normalisation's mean, from 0 to 1. One number serves every channel.",
            _per_channel(between(0, 1)),
            parse_numbers,
        ),
    ] = None
    std: Annotated[
        Sequence[float] | None,
        Option("R,G,B", "Its standard deviation.", _per_channel(between(1e-4, 10)), parse_numbers),
    ] = None
    eps: Annotated[float | None, Option("X", "Batch norm's epsilon.", between(0, 1))] = None
    detections: Annotated[int | None, Option("N", "The most detections per frame.", UP_TO_TOP_K)] = None
    nms_iou: Annotated[
        float | None, Option("X", "The final NMS's overlap limit. DETR has none unless given.", between(0, 1))
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalise == "none" and (self.mean is not None or self.std is not None):
            raise DetrtError("--normalise none uses no --mean or --std. Leave those out, or it.")
