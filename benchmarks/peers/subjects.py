"""Each model as its own library runs it, and as its documentation exports it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize, resize

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, size_of
from detrt.export.loaded import LoadedModel
from detrt.export.trace import trace
from detrt.families.loading import load_detector
from detrt.graph.model import with_manifest
from tests.support import peers as common
from tests.support import zoo


@dataclass(frozen=True)
class Subject:
    family: LoadedModel
    model: nn.Module  # from one tensor to a tuple of them
    prepare: Callable[[Tensor], Tensor]  # from uint8 RGB [3, H, W]
    finish: Callable[[Sequence[Tensor], Size], Detections]
    example: Image

    @property
    def canvas(self) -> Size:
        return self.family.resize.canvas_for(size_of(self.example))

    def run(self, model: Callable[[Tensor], Sequence[Any]], device: str) -> Callable[[Image], Detections]:
        """Frame to boxes around any form of the model. The frame goes to the device before it is processed."""

        def detect(frame: Image) -> Detections:
            outputs = model(self.prepare(torch.from_numpy(frame).to(device).flip(2).permute(2, 0, 1)))
            return self.finish([torch.as_tensor(output) for output in outputs], size_of(frame))

        return detect

    def stock_export(self, path: Path, model: nn.Module | None = None, device: str = "cpu") -> str:
        """At a fixed size, which lets every runtime do its best."""
        if not path.exists():
            example = self.prepare(common.rgb_tensor(self.example).to(device))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.onnx.export(
                    model or self.model, (example,), path, input_names=["x"], opset_version=17, dynamo=False
                )
        return str(path)

    def our_export(self, path: Path) -> Path:
        """Unchecked, since seeded weights have too many near-ties. The drift beside each time is the check."""
        if not path.exists():
            path.write_bytes(with_manifest(*trace(self.family, self.canvas, 1)).SerializeToString())
        return path


class Plain(nn.Module):
    def __init__(self, inner: nn.Module, call: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.inner, self.call = inner, call
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(self.inner, *inputs))


def first_result(model: nn.Module, x: Tensor) -> list[Tensor]:
    (found,) = model([x])
    return [found[name] for name in ("boxes", "scores", "labels")]


def faster_rcnn(weights: Path | None, short_side: int, example: Image) -> Subject:
    model = common.torchvision_model(weights) if weights else zoo.torchvision_detector(common.FASTER_RCNN)
    model.transform.min_size, model.transform.max_size = (short_side,), round(1333 * short_side / 800)
    family = load_detector(model)
    if len(family.labels) == 2:
        family.labels = ("background", "person")
    return Subject(
        family,
        Plain(model, first_result),
        lambda pixels: pixels.contiguous() / 255,
        lambda outputs, size: common.as_detections(*(output.cpu() for output in outputs)),
        example,
    )


def detr(trained: object, short_side: int, example: Image) -> Subject:
    def prepare(pixels: Tensor) -> Tensor:
        """What transformers' processor computes, without its overhead."""
        pixels = resize(pixels[None], family.resize.scaled((pixels.shape[2], pixels.shape[1]))[::-1], antialias=True)
        return normalize(pixels / 255, family.mean, family.std, inplace=True).contiguous()

    model = common.transformers_model()[0] if trained else zoo.seeded_detr()
    family = load_detector(model, short_side=short_side)
    return Subject(
        family,
        Plain(model, lambda model, x: model(x)[:2]),
        prepare,
        lambda outputs, size: common.detr_detections(outputs[0][0], outputs[1][0], size),
        example,
    )
