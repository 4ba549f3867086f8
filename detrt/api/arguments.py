"""The arguments of each verb, for Python and for the command line. This module imports nothing slow."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from detrt.calibration.options import CalibrationOptions, TargetOptions
from detrt.core.canvas import Size
from detrt.core.options import (
    Allowed,
    File,
    Option,
    Options,
    Paths,
    between,
    parse_numbers,
    parse_size,
    parse_words,
    positive,
)
from detrt.core.precisions import PRECISIONS
from detrt.datasets.options import Images, SamplingOptions
from detrt.distillation.options import DistillOptions
from detrt.export.options import CanvasOptions, CheckpointOptions
from detrt.families import ModelOptions
from detrt.runtime.options import CONFIDENCE, DEFAULT_CONF, BackendName, NamedSize, PrecisionName
from detrt.tracking.options import TrackingOptions
from detrt.training.options import SessionOptions, TrainingOptions
from detrt.tuning.options import Goal, ShrinkOptions
from detrt.video.options import SourceOptions

MAX_STREAMS = 64
CONF_FOR_SCORING = 0.05

_OUTPUT = ("--output", "-o")

_AnyModel = Annotated[
    Any,
    Option("MODEL", "A name, a Hub id, a checkpoint, a save_pretrained folder, or module:function.", positional=True),
]
_OnnxFile = Annotated[File, Option("MODEL", "An ONNX file from detrt export.", positional=True)]
_RunnableModel = Annotated[
    File, Option("MODEL", "An .onnx or .engine file, or a name such as detr-resnet-50.", positional=True)
]
_OnnxOutput = Annotated[File, Option("FILE", "The .onnx file to write.", flags=_OUTPUT)]
_Check = Annotated[
    Paths | None,
    Option("IMAGES", "An image or folder to check the result on. Default: the bundled photo.", repeated=True),
]


@dataclass(frozen=True)
class ExportArguments(CheckpointOptions, CanvasOptions, ModelOptions, ShrinkOptions):
    model: _AnyModel
    path: _OnnxOutput
    _: KW_ONLY
    check: _Check = None
    data: Annotated[File | None, Option("FILE", "A COCO file, to find the preprocessing and measure AP.")] = None
    images: Images = None


@dataclass(frozen=True)
class CalibrateArguments(TargetOptions, CalibrationOptions):
    model: _OnnxFile
    sources: Annotated[
        Paths,
        Option("SOURCE", "Folders, images, videos or cameras with typical frames.", repeated=True, positional=True),
    ]
    path: Annotated[
        File | None, Option("FILE", "The .onnx file to write. Default: MODEL.int8.onnx.", flags=_OUTPUT)
    ] = None

    @property
    def output(self) -> Path:
        return Path(self.path or Path(self.model).parent / f"{Path(self.model).stem}.int8.onnx")


@dataclass(frozen=True)
class TuneArguments(Goal, SamplingOptions, CheckpointOptions, CanvasOptions, ModelOptions):
    model: _AnyModel
    data: Annotated[Paths, Option("DATA", "A COCO instances file; or a folder, video or camera.", repeated=True)]
    path: _OnnxOutput
    _: KW_ONLY
    images: Images = None
    keep_front: Annotated[File | None, Option("DIR", "Also write every model of the front here.")] = None


@dataclass(frozen=True)
class BuildArguments(CalibrationOptions):
    model: _OnnxFile
    path: Annotated[File | None, Option("FILE", "The .engine file to write. Default: beside MODEL.", flags=_OUTPUT)] = (
        None
    )
    _: KW_ONLY
    precision: PrecisionName = None
    plugins: Annotated[bool, Option("", "Without them, the plan is slower and loads without detrt.")] = True
    target: Annotated[str | None, Option("smXX", "Build for this RTX card with TensorRT-RTX and no GPU.")] = None
    check: _Check = None
    calib: Annotated[
        Paths | None, Option("SOURCE", "Calibrate for INT8 on this folder, video or camera.", repeated=True)
    ] = None
    report: Annotated[bool, Option("", "Time an INT8 engine against an FP16 one.")] = True

    @property
    def output(self) -> Path:
        return Path(self.path or Path(self.model).parent / f"{Path(self.model).stem}.engine")


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(Options):
    conf: Annotated[
        float | None,
        Option(
            "X",
            f"The lowest confidence to keep. Default: {DEFAULT_CONF}, or {CONF_FOR_SCORING} with --ids.",
            CONFIDENCE,
        ),
    ] = None
    backend: BackendName = None
    precision: PrecisionName = None


_FRAME_SIZES = Allowed(lambda sizes: not sizes or between(1, math.inf).accepts(sizes), "Give sides of 1 or more.")


@dataclass(frozen=True, kw_only=True)
class DetectorScope(Options):
    """The arguments of `Detector` that are not those of `run`, or take other forms there."""

    classes: Annotated[str | int | Iterable[str | int] | None, Option("A,B", "Keep only these, by name or id.")] = None
    like: Annotated[
        Size | Sequence[Size] | None, Option("WxH", "The frame sizes to fit a canvas to.", _FRAME_SIZES, parse_size)
    ] = None


@dataclass(frozen=True)
class RunArguments(DetectorOptions, TrackingOptions, SourceOptions):
    model: _RunnableModel
    sources: Annotated[
        Sequence[str],
        Option(
            "SOURCE",
            "Images, videos, folders, globs, a camera's index or device, csi://0, an rtsp:// or http:// stream, "
            "a GStreamer pipeline, or a .toml file that lists sources.",
            repeated=True,
            positional=True,
        ),
    ]
    _: KW_ONLY
    outputs: Annotated[
        Sequence[File],
        Option(
            "FILE",
            "An .mp4, .jsonl, .json (COCO), .txt (MOTChallenge) or image file, a folder/, "
            "or - for JSON Lines on stdout. Takes {source}, {time} and {frame}.",
            flags=_OUTPUT,
            repeated=True,
        ),
    ] = ()
    overwrite: Annotated[bool, Option("", "Also replace files that detrt did not write.")] = False
    ids: Annotated[File | None, Option("FILE", "A COCO file, whose image and category ids -o out.json takes.")] = None
    classes: Annotated[Sequence[str] | None, Option("A,B", "Keep only these, by name or id.", parse=parse_words)] = None
    trails: Annotated[bool, Option("", "Track, and draw each object's recent path.")] = False
    show: Annotated[bool, Option("", "Open a window; q closes it.")] = False
    web: Annotated[bool, Option("", "Serve a page, /healthz and /metrics on 127.0.0.1:8080.")] = False
    web_address: Annotated[
        str | None, Option("[HOST:]PORT", "Serve them here instead. Beyond loopback, set DETRT_TOKEN.")
    ] = None
    segment: Annotated[float | None, Option("SECONDS", "Start a new recording this often.")] = None
    wait: Annotated[bool, Option("", "Keep trying if no camera opens at the start.")] = False


@dataclass(frozen=True)
class EvaluateArguments(TrackingOptions, SamplingOptions):
    model: _RunnableModel
    data: Annotated[
        Paths,
        Option(
            "DATA",
            "A COCO instances file; with --video, MOTChallenge labels; with --against, a folder, video or camera.",
            repeated=True,
        ),
    ] = ()
    _: KW_ONLY
    images: Images = None
    video: Annotated[
        File | None, Option("FILE", "Score this video's tracks against --data, or else against the every-frame run.")
    ] = None
    conf: Annotated[
        float | None, Option("X", f"For tracks: the confidence, as in detrt run. Default: {DEFAULT_CONF}.", CONFIDENCE)
    ] = None
    classes: Annotated[
        Sequence[Any] | None,  # names or ids
        Option("A,B", "The classes to track. Default: with labels person, and otherwise all.", parse=parse_words),
    ] = None
    against: Annotated[File | None, Option("OTHER", "A model to compare with, on the same frames.")] = None
    size: NamedSize = None
    worst: Annotated[
        File | None,
        Option("DIR", "Where to draw the frames that differ most. With no labels, the command uses worst-frames."),
    ] = None
    backend: BackendName = None


_PRECISION_LIST = Allowed(lambda names: set(names) <= PRECISIONS.keys(), "Choose among fp32, fp16 and int8.")
_CAMERA_RATE = Allowed(between(0.1, 1e9).accepts, "Give a camera's rate, such as 30.")
_PLOT_NAME = Allowed(
    lambda name: Path(name).suffix.lower() in (".png", ".svg", ".pdf"), "End it in .png, .svg or .pdf."
)


@dataclass(frozen=True)
class BenchArguments(Options):
    models: Annotated[
        Paths,
        Option("MODEL", "Engines, .onnx files, or names such as detr-resnet-50.", repeated=True, positional=True),
    ]
    _: KW_ONLY
    source: Annotated[File | None, Option("SOURCE", "Frames to time on. Default: those of --data, or a photo.")] = None
    precision: Annotated[
        Sequence[str],
        Option(
            "A,B",
            "Among fp32, fp16 and int8. Default: as detrt run.",
            _PRECISION_LIST,
            lambda text: parse_words(text.lower()),
        ),
    ] = ()
    data: Annotated[File | None, Option("FILE", "A COCO instances file, to measure AP too.")] = None
    images: Images = None
    calib: Annotated[
        Paths | None,
        Option("SOURCE", "Frames to calibrate INT8 on. Default: --source, or half of --data.", repeated=True),
    ] = None
    size: NamedSize = None
    fps: Annotated[float | None, Option("N", "Pace the frames as a camera would.", _CAMERA_RATE)] = None
    streams: Annotated[
        int | None, Option("N", "How many cameras' frames arrive together.", between(1, MAX_STREAMS))
    ] = None
    seconds: Annotated[float, Option("SECONDS", "How long to time each model.", positive())] = 15
    layers: Annotated[bool, Option("", "Also time each layer.")] = False
    plot: Annotated[File | None, Option("FILE", "Draw the latencies to a .png, .svg or .pdf file.", _PLOT_NAME)] = None
    backend: BackendName = None


@dataclass(frozen=True)
class InspectArguments(Options):
    model: _RunnableModel
    image: Annotated[File | None, Option("IMAGE", "An image, to draw each step of the model on.", positional=True)] = (
        None
    )
    _: KW_ONLY
    output: Annotated[File, Option("DIR", "The folder for the pictures.", flags=_OUTPUT)] = "inspection"
    conf: Annotated[float, Option("X", "The least confidence of a detection.", CONFIDENCE)] = DEFAULT_CONF
    box: Annotated[
        Sequence[float] | None,
        Option("X1,Y1,X2,Y2", "An object to follow through the model's steps.", parse=parse_numbers),
    ] = None
    point: Annotated[
        Sequence[float] | None,
        Option("X,Y", "Where to show DETR's encoder attention, or the anchors.", parse=parse_numbers),
    ] = None
    data: Annotated[File | None, Option("FILE", "A COCO file, to measure how the anchors cover its boxes.")] = None
    images: Images = None
    size: NamedSize = None


@dataclass(frozen=True)
class FinetuneArguments(TrainingOptions, SessionOptions, CheckpointOptions, ModelOptions):
    model: _AnyModel
    data: Annotated[File, Option("FILE", "A COCO instances file to train on.")]
    path: Annotated[File, Option("FILE", "The checkpoint to write.", flags=_OUTPUT)]
    _: KW_ONLY
    images: Images = None
    val: Annotated[File | None, Option("FILE", "A COCO file to validate on. Default: an eighth of --data.")] = None
    val_images: Annotated[File | None, Option("DIR", "The images of --val. Default: --images, or beside it.")] = None


@dataclass(frozen=True)
class DistillArguments(DistillOptions, SessionOptions, CheckpointOptions, ModelOptions):
    teacher: Annotated[
        File, Option("TEACHER", "An .onnx or .engine file, or a name such as detr-resnet-50.", positional=True)
    ]
    data: Annotated[Paths, Option("SOURCE", "A video, folder or camera to learn from.", repeated=True)]
    path: Annotated[File, Option("FILE", "The .onnx file to write. Its checkpoint goes beside it.", flags=_OUTPUT)]
    _: KW_ONLY
    student: Annotated[
        Any,
        Option("MODEL", "Any that detrt finetune takes. Default: a small Faster R-CNN, fitted to the objects."),
    ] = None
