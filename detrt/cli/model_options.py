"""The options that say how to read a checkpoint and what canvas to give it, which several verbs share."""

import functools
import inspect
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any

import typer

from detrt.cli.options import given, option, parse_ids, parse_numbers, parse_size
from detrt.errors import DetrtError

Model = Annotated[
    str, typer.Argument(help="A name, a Hub id, a checkpoint, a save_pretrained folder, or module:function.")
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")]


def _parse_stretch(text: str | None) -> tuple[int, int] | bool | None:
    try:
        return False if text == "none" else parse_size(text)
    except DetrtError as error:
        raise DetrtError(f"--stretch is {text}. Write it as WIDTHxHEIGHT, such as 640x640, or none.") from error


def _settings(
    weights: Annotated[Path | None, option("FILE", "Your checkpoint, for a named or self-built MODEL.")] = None,
    weights_key: Annotated[str | None, option("KEY", "Which of several models in the file. Default: the EMA.")] = None,
    labels: Annotated[str | None, option("FILE", "Class names: one per line, or COCO JSON; or the word coco.")] = None,
    size: Annotated[str | None, option("WxH", "The canvas. Default: one that holds any landscape frame.")] = None,
    like: Annotated[str | None, option("SOURCE", "Fit the canvas to this image, video or camera.")] = None,
    batch: Annotated[int | None, option("N", "Frames per inference. Default: 1.")] = None,
    allow_pickle: Annotated[
        bool | None, typer.Option("--allow-pickle", help="Load a pickled model, which runs the code in it.")
    ] = None,
    short_side: Annotated[int | None, option("N", "Scale frames to this short side.")] = None,
    long_side: Annotated[int | None, option("N", "The limit on the long side. Default: in proportion.")] = None,
    stretch: Annotated[str | None, option("WxH|none", "Stretch every frame to this size, as in training.")] = None,
    normalise: Annotated[str | None, option("once|twice|none", "How often training normalised a frame.")] = None,
    pixel_range: Annotated[int | None, option("1|255", "The value of white before normalising.")] = None,
    channel_order: Annotated[str | None, option("rgb|bgr", "The order of the colours in training.")] = None,
    mean: Annotated[str | None, option("R,G,B", "The normalisation's mean, on a 0-1 scale.")] = None,
    std: Annotated[str | None, option("R,G,B", "The normalisation's standard deviation.")] = None,
    eps: Annotated[float | None, option("X", "Batch norm's epsilon.")] = None,
    detections: Annotated[int | None, option("N", "The most detections per frame.")] = None,
    nms_iou: Annotated[float | None, option("X", "The final NMS's overlap limit. DETR has none unless given.")] = None,
    anchor_sizes: Annotated[str | None, option("A,B/C,D", "Faster R-CNN: with / between pyramid levels.")] = None,
    aspect_ratios: Annotated[str | None, option("A,B,C", "Faster R-CNN: the anchors' height over width.")] = None,
    candidates: Annotated[int | None, option("N", "Faster R-CNN: proposals per level before NMS.")] = None,
    proposals: Annotated[int | None, option("N", "Faster R-CNN: proposals after NMS.")] = None,
    rpn_skip: Annotated[int | None, option("N", "Faster R-CNN: leave the N finest levels out of the RPN.")] = None,
    score_threshold: Annotated[float | None, option("X", "Faster R-CNN: drop scores up to this.")] = None,
    roi_pooling: Annotated[str | None, option("align|max", "Single-level Faster R-CNN: the pooler.")] = None,
    stride: Annotated[int | None, option("16|32", "VGG16: without or with its last pooling.")] = None,
    dilation: Annotated[bool | None, typer.Option(help="DETR: whether the backbone is DC5.")] = None,
    heads: Annotated[int | None, option("N", "DETR: attention heads.")] = None,
    auxiliary_loss: Annotated[bool | None, typer.Option(help="DETR: whether transformers trained it so.")] = None,
    box_format: Annotated[str | None, option("cxcywh|xywh|xyxy", "DETR: the boxes that it learnt to give.")] = None,
    decoder_layers: Annotated[int | None, option("N", "DETR: keep only the first N decoder layers.")] = None,
    segments: Annotated[int | None, option("N", "Panoptic DETR: the most masks per frame. Default: 32.")] = None,
    segment_threshold: Annotated[float | None, option("X", "Panoptic DETR: the score that earns a mask.")] = None,
    stuff: Annotated[str | None, option("IDS", "Panoptic DETR: the classes to merge, such as 0,92-200.")] = None,
) -> dict[str, Any]:
    """Those that were given, as `export_onnx` takes them."""
    values = dict(locals())
    from detrt.runtime.sources import Source
    from detrt.workflows.run import frame_size

    values |= {name: parse_numbers(values[name], f"--{name}") for name in ("mean", "std")}
    values |= {
        "anchor_sizes": parse_numbers(anchor_sizes, "--anchor-sizes", levels=True),
        "aspect_ratios": parse_numbers(aspect_ratios, "--aspect-ratios", levels=True),
        "stuff": parse_ids(stuff, "--stuff"),
        "size": parse_size(size),
        "stretch": _parse_stretch(stretch),
        "like": frame_size(Source.parse(like)) if like else None,
    }
    return given(**values)


def with_model_options(verb: Callable[..., None], without: Container[str] = ()) -> Callable[..., None]:
    """Gives the verb these options in place of its first parameter, which gets their values."""
    shared = {name: each for name, each in inspect.signature(_settings).parameters.items() if name not in without}
    _, *own = inspect.signature(verb).parameters.values()

    @functools.wraps(verb)
    def command(**values: Any) -> None:
        verb(_settings(**{name: values.pop(name) for name in shared}), **values)

    command.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared.values())}
    return command
