"""Each model family as the export workflow sees it: its settings, its fixed-shape form, its reference."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import batched_nms
from torchvision.transforms.functional import normalize

from detrt.core.canvas import ResizeRule, Size, round_canvas
from detrt.core.detections import Detections, Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.export.backbones import swap_red_and_blue
from detrt.export.colours import Colours
from detrt.export.detr import Detr
from detrt.export.faster_rcnn import FixedFasterRCNN, features_of, proposing
from detrt.export.layers import Normalize
from detrt.export.live_faster_rcnn import OwnCall, rule_of
from detrt.export.ops import Operators
from detrt.export.pooling import pool_on_canvas
from detrt.export.settings import Choices
from detrt.export.suppression import Suppressed


class Family(ABC):
    name: str
    source: str
    labels: Sequence[str]
    resize: ResizeRule
    mean: tuple[float, ...]
    std: tuple[float, ...]
    score_threshold: float
    assumed: Mapping[str, str] = MappingProxyType({})
    open_settings: frozenset[str] = frozenset()  # those for which labelled images may show a better value
    other_models: Sequence[str] = ()  # in the same checkpoint, by their --weights-key
    saved_names: Mapping[str, Any] = MappingProxyType({})  # what may be its class names, by where they were found
    size_limit: Size | None = None  # the size that its image processor fits every frame in
    own_call: OwnCall | None = None  # of a live Faster R-CNN
    has_background = False  # whether class 0 is no class

    @abstractmethod
    def take_colours(self, colours: Colours) -> None:
        """Makes it normalise so. A network that took BGR has its weights reordered, so that every model takes RGB."""

    @abstractmethod
    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        """The module that maps (image, size) to (boxes, scores, classes, count)."""

    @abstractmethod
    def _detect(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        """The original model on normalised, padded pixels [1, 3, H, W]: boxes, scores, classes."""

    @abstractmethod
    def trim(self, choices: Choices) -> None:
        """Takes out the parts that the user does without."""

    @property
    @abstractmethod
    def structure(self) -> dict[str, int]:
        """How many it has of each part that it could have fewer of."""

    def take_labels(self, id2label: Mapping[Any, str] | None) -> None:
        """A configuration that was copied from another model names another number of classes, and is ignored."""
        names = {int(index): name for index, name in (id2label or {}).items()}
        if len(names) == len(self.labels):
            self.labels = [names[index] for index in sorted(names)]

    def canvas_for(self, frame: Size | None) -> Size:
        """The smallest canvas for frames of this size, or for any landscape frame."""
        if self.size_limit:
            return round_canvas(self.resize.fitted(frame, self.size_limit) if frame else self.size_limit)
        return self.resize.canvas_for(frame)

    def manifest(self, canvas: Size, batch: int, max_detections: int) -> Manifest:
        return Manifest(
            family=self.name,
            source=self.source,
            labels=tuple(self.labels),
            canvas=canvas,
            batch=batch,
            resize=self.resize,
            mean=self.mean,
            std=self.std,
            max_detections=max_detections,
            score_threshold=self.score_threshold,
            assumed=dict(self.assumed),
        )

    def pixels(self, frame: Image, size: Size, canvas: Size) -> Tensor:
        pixels = torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
        pixels = nn.functional.interpolate(pixels, size[::-1], mode="bilinear", antialias=self.resize.antialias)
        pixels = normalize(pixels, self.mean, self.std)
        return nn.functional.pad(pixels, (0, canvas[0] - size[0], 0, canvas[1] - size[1]))

    @torch.no_grad()
    def reference(self, frame: Image, size: Size, canvas: Size) -> Detections:
        """What PyTorch finds when it resizes `frame` to `size` itself, and pads it to `canvas`."""
        pixels = self.pixels(frame, size, canvas)
        boxes, scores, classes = (tensor.numpy() for tensor in self._detect(pixels, size))
        return Detections(boxes, scores, classes.astype(np.int32), self.labels).rescaled(size, size_of(frame))


def first_among_ties(objectness: Tensor, counts: list[int], limit: int) -> Tensor:
    """torchvision's best anchors per level, with ties going to the lower index as they do in ONNX.

    `torch.topk` takes any of them, and the anchors over padding or a flat wall tie by the hundred.
    """
    levels = zip(objectness.split(counts, 1), accumulate(counts, initial=0), strict=False)
    return torch.cat([level.argsort(dim=1, descending=True, stable=True)[:, :limit] + at for level, at in levels], 1)


def settle_ties(model: FasterRCNN) -> None:
    model.rpn._get_top_n_idx = partial(first_among_ties, limit=model.rpn.pre_nms_top_n())


class FasterRCNNFamily(Family):
    name = "faster_rcnn"
    has_background = True

    def __init__(self, model: FasterRCNN, source: str) -> None:
        transform, heads = model.transform, model.roi_heads
        self.model, self.source, self.resize = model.eval(), source, rule_of(model)
        self.mean, self.std = tuple(map(float, transform.image_mean)), tuple(map(float, transform.image_std))
        self.score_threshold = float(heads.score_thresh)
        with torch.no_grad():
            try:
                features = features_of(model.backbone, torch.zeros(1, 3, 256, 256))
            except RuntimeError as error:
                raise DetrtError(f"{source} cannot take a 3-channel image, as detrt gives it: {error}") from error
            except AttributeError as error:
                raise DetrtError(
                    f"{source} does not run on this torchvision: {error}. Where it does run, save its weights alone: "
                    "torch.save(model.state_dict(), FILE)"
                ) from error
            pooled = pool_on_canvas(heads.box_roi_pool, features, torch.tensor([[0.0, 0, 99, 99]]), (256, 256))
            classes = heads.box_predictor(heads.box_head(pooled))[0].shape[1]
        if classes < 2:
            raise DetrtError(f"{source} has only the background class. Train it with num_classes = classes + 1.")
        self.labels = ["background", *(f"class_{i}" for i in range(1, classes))]

    @torch.no_grad()
    def take_colours(self, colours: Colours) -> None:
        rgb, backbone = colours.in_rgb_order(), self.model.backbone
        self.mean = self.model.transform.image_mean = rgb.mean
        self.std = self.model.transform.image_std = rgb.std
        if colours.bgr:
            pixels = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
            before, *_ = features_of(backbone, pixels.flip(1)).values()
            swap_red_and_blue(backbone)
            after, *_ = features_of(backbone, pixels).values()
            if (after - before).abs().max() > 1e-3 * before.abs().max():
                raise DetrtError(f"{self.source} cannot be made to take BGR: it does not begin with one convolution.")

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        return FixedFasterRCNN(self.model, len(self.labels), canvas, ops)

    def trim(self, choices: Choices) -> None:
        skip, levels = choices.given("rpn_skip", 0), self.structure["rpn_levels"]
        if skip >= levels:
            raise DetrtError(f"--rpn-skip is {skip}, but the RPN of {self.source} has {levels} level(s). Skip fewer.")
        generator = self.model.rpn.anchor_generator
        for name in ("sizes", "aspect_ratios", "cell_anchors") if skip else ():
            setattr(generator, name, getattr(generator, name)[skip:])

    @property
    def structure(self) -> dict[str, int]:
        rpn = self.model.rpn
        levels = len(rpn.anchor_generator.num_anchors_per_location())
        return {"candidates": rpn.pre_nms_top_n(), "proposals": rpn.post_nms_top_n(), "rpn_levels": levels}

    def _detect(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        settle_ties(self.model)
        images, heads = ImageList(pixels, [size[::-1]]), self.model.roi_heads
        features = features_of(self.model.backbone, pixels)
        proposals, _ = self.model.rpn(images, proposing(features, self.structure["rpn_levels"]))
        pool_on_canvas(heads.box_roi_pool, features, proposals[0][:1], (pixels.shape[3], pixels.shape[2]))
        (found,), _ = heads(features, proposals, images.image_sizes)
        return found["boxes"], found["scores"], found["labels"]


class DetrFamily(Family):
    name = "detr"
    score_threshold = 0.0
    nms_iou: float | None = None
    original: nn.Module | None = None  # the user's live transformers model: a better reference than ours
    took_bgr = False

    def __init__(self, model: Detr, source: str, resize: ResizeRule) -> None:
        self.model, self.source, self.resize = model.eval(), source, resize
        self.labels = [f"class_{i}" for i in range(model.config.classes)]
        self.mean, self.std = model.config.mean, model.config.std

    def take_colours(self, colours: Colours) -> None:
        rgb = colours.in_rgb_order()
        self.mean, self.std = rgb.mean, rgb.std
        self.model.config = replace(self.model.config, mean=rgb.mean, std=rgb.std)
        self.model.normalize = Normalize(rgb.mean, rgb.std)
        self.took_bgr = colours.bgr
        if colours.bgr:
            swap_red_and_blue(self.model.backbone)

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        return self.model if self.nms_iou is None else Suppressed(self.model, float(self.nms_iou), ops)

    def trim(self, choices: Choices) -> None:
        self.nms_iou, present = choices.given("nms_iou"), len(self.model.decoder)
        if (layers := choices.given("decoder_layers", present)) > present:
            raise DetrtError(f"--decoder-layers is {layers}, but {self.source} has {present}. Choose at most that.")
        del self.model.decoder[layers:]
        if self.original is not None:
            del self.original.model.decoder.layers[layers:]

    @property
    def structure(self) -> dict[str, int]:
        return {"decoder_layers": len(self.model.decoder)}

    def _detect(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        if self.original is None:
            logits, cxcywh = self.model.predict(pixels, torch.tensor([size]))
        else:
            logits, own_boxes = self.run_original(pixels, size)[:2]
            cxcywh = self.model.as_cxcywh(own_boxes)
        boxes, scores, classes, _ = self.model.select(logits, cxcywh, torch.tensor([size]))
        kept = slice(None) if self.nms_iou is None else batched_nms(boxes[0], scores[0], classes[0], self.nms_iou)
        return boxes[0, kept], scores[0, kept], classes[0, kept]

    def run_original(self, pixels: Tensor, size: Size) -> Any:
        assert self.original is not None
        mask = torch.zeros(1, *pixels.shape[2:], dtype=torch.long)
        mask[:, : size[1], : size[0]] = 1
        return self.original(pixel_values=pixels.flip(1) if self.took_bgr else pixels, pixel_mask=mask)
