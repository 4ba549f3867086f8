"""What every later step must know about an exported model. It travels in the ONNX metadata."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from detrt.core.canvas import MAX_CANVAS_SIDE, ResizeRule, Size
from detrt.core.errors import DetrtError
from detrt.core.operators import MAX_BATCH

FORMAT_VERSION = 3
UNDISTILLED_VERSION = 2  # of any model but a student, so that earlier releases read it
METADATA_KEY = "detrt"
INPUTS = ("image", "size")
OUTPUTS = ("boxes", "scores", "classes", "count")
PANOPTIC_OUTPUTS = ("winners", "areas")
MASK_STRIDE = 4
UNREAD_CALL = ".forward"  # ends the name of the assumption that a wrapper adds nothing, which no data can confirm


def is_unnamed(label: str) -> bool:
    """Whether it is our placeholder for a class with no name, or transformers'."""
    return bool(re.fullmatch(r"(class|LABEL)_\d+", label))


@contextmanager
def reading(path: Path, cure: str) -> Iterator[None]:
    """Turns whatever malformed JSON raises into an error that names the file."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DetrtError(f"{path} is damaged ({type(error).__name__}: {error}). {cure}") from error


def require_valid(record: object, **valid: object) -> None:
    """For use while `reading`. Each keyword names a field of `record`, and says whether it is sound."""
    for name, is_sound in valid.items():
        if not is_sound:
            raise ValueError(f"{name} cannot be {reprlib.repr(getattr(record, name))}")


def _within(limit: int, *numbers: object) -> bool:
    return all(type(number) is int and 0 < number <= limit for number in numbers)


def without_version(data: Mapping[str, Any], supported: int, path: Path) -> dict[str, Any]:
    """The other fields of a stored record, if this detrt can read its version."""
    fields = dict(data)
    version = fields.pop("format_version")
    if version > supported:
        raise DetrtError(f"{path} has format version {version}, but this detrt reads up to {supported}. Upgrade detrt.")
    return fields


@dataclass(frozen=True)
class Quantization:
    target: str  # the back end that the Q/DQ nodes are placed for: "tensorrt" or "cpu"
    method: str  # how the ranges were chosen
    share: float  # of the multiply-adds that are in INT8


@dataclass(frozen=True)
class Panoptic:
    queries: int  # how many of the best get a mask
    threshold: float  # the score above which one competes for pixels
    stuff: tuple[int, ...]  # the classes whose segments are merged


@dataclass(frozen=True)
class Distilled:
    """What a student learnt from. It is special to that footage."""

    teacher: str
    footage: tuple[str, ...]  # the sources' names


@dataclass(frozen=True)
class Manifest:
    """What an ONNX file says of its model. `export_onnx` returns it, and `Detector.manifest` holds it.

    Example:
        manifest = export_onnx("person.pth", "person.onnx")
        print(manifest.canvas, manifest.confirmed, manifest.assumed)
    """

    family: str
    source: str
    labels: tuple[str, ...]  # indexed by class id
    canvas: Size
    batch: int
    resize: ResizeRule
    mean: tuple[float, ...]  # RGB, on a 0-1 scale; the graph applies both
    std: tuple[float, ...]
    max_detections: int
    score_threshold: float  # nothing at or below it leaves the graph
    checked: bool = False
    assumed: dict[str, str] = field(default_factory=dict)  # settings that the checkpoint did not hold
    accuracy: dict[str, float] = field(default_factory=dict)  # ap and ap50, if measured at export
    quantization: Quantization | None = None
    levers: dict[str, float] = field(default_factory=dict)  # the export's options that trade accuracy for speed
    panoptic: Panoptic | None = None
    distilled: Distilled | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return OUTPUTS + PANOPTIC_OUTPUTS if self.panoptic else OUTPUTS

    @property
    def confirmed(self) -> bool:
        """Whether it passed its check, and whatever was assumed was then tried on labelled images."""
        has_unread_call = any(name.endswith(UNREAD_CALL) for name in self.assumed)
        return self.checked and not has_unread_call and bool(self.accuracy or not self.assumed)

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        if self.distilled:
            return {"format_version": FORMAT_VERSION, **fields}
        del fields["distilled"]
        return {"format_version": UNDISTILLED_VERSION, **fields}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], path: Path) -> "Manifest":
        fields = without_version(data, FORMAT_VERSION, path)
        fields |= {name: tuple(fields[name]) for name in ("labels", "canvas", "mean", "std")}
        fields["resize"] = ResizeRule.from_dict(fields["resize"])
        if fields.get("quantization"):
            fields["quantization"] = Quantization(**fields["quantization"])
        if panoptic := fields.get("panoptic"):
            fields["panoptic"] = Panoptic(**{**panoptic, "stuff": tuple(panoptic["stuff"])})
        if distilled := fields.get("distilled"):
            fields["distilled"] = Distilled(**{**distilled, "footage": tuple(distilled["footage"])})
        manifest = cls(**fields)
        manifest._require_valid()
        return manifest

    def _require_valid(self) -> None:
        rule, placed = self.resize, self.quantization
        width, height = rule.stretch or (1, 1)
        require_valid(
            self,
            labels=self.labels and all(isinstance(label, str) for label in self.labels),
            canvas=len(self.canvas) == 2 and _within(MAX_CANVAS_SIDE, *self.canvas),
            batch=_within(MAX_BATCH, self.batch),
            max_detections=_within(1 << 16, self.max_detections),
            score_threshold=-1 <= self.score_threshold <= 1,
            resize=rule.style in ("torchvision", "detr")
            and all(1 <= side < 1 << 31 for side in (rule.short_side, rule.long_side, width, height)),
            quantization=placed is None or placed.target in ("tensorrt", "cpu"),
            panoptic=self.panoptic is None
            or (_within(min(255, self.max_detections), self.panoptic.queries) and 0 <= self.panoptic.threshold <= 1),
        )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], path: Path) -> "Manifest":
        if METADATA_KEY not in metadata:
            raise DetrtError(f"{path} was not exported by detrt. Make it with: detrt export MODEL -o {path}")
        with reading(path, "Export it again."):
            return cls.from_dict(json.loads(metadata[METADATA_KEY]), path)

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(self.to_dict())}
