"""A Faster R-CNN with its weights and settings."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList

from detrt.core.canvas import Size
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.export.backbones import swap_red_and_blue
from detrt.export.colours import Colours
from detrt.export.grey import give_luma, grey_stem, luma_of, takes_luma
from detrt.export.loaded import LoadedModel, Prediction
from detrt.export.ops import Operators
from detrt.export.settings import Choices
from detrt.families.faster_rcnn import FAMILY
from detrt.families.faster_rcnn.levers import rpn_ladders
from detrt.families.faster_rcnn.network import FixedFasterRCNN, features_of, rpn_features
from detrt.families.faster_rcnn.own_call import OwnCall, rule_of
from detrt.families.faster_rcnn.pooling import pool_on_canvas
from detrt.families.faster_rcnn.saving import settings_to_save
from detrt.tuning.levers import Ladders, Levers


def _best_anchors(objectness: Tensor, counts: list[int], limit: int) -> Tensor:
    """The indices of each level's best anchors, with ties going to the lower index."""
    best = []
    first = 0
    for level in objectness.split(counts, 1):
        best.append(first + level.argsort(dim=1, descending=True, stable=True)[:, :limit])
        first += level.shape[1]
    return torch.cat(best, 1)


def settle_ties(model: FasterRCNN) -> None:
    """Makes the RPN break ties as ONNX does.

    `torch.topk` takes any of them, and the anchors over padding or a flat wall tie by the hundred.
    """
    model.rpn._get_top_n_idx = partial(_best_anchors, limit=model.rpn.pre_nms_top_n())


@torch.no_grad()
def _count_classes(model: FasterRCNN, source: str) -> int:
    """With the background. The model is run, since its predictor may be the user's own."""
    try:
        features = features_of(model.backbone, torch.zeros(1, 3, 256, 256))
    except RuntimeError as error:
        raise DetrtError(f"{source} cannot take a 3-channel image, as detrt gives it: {error}") from error
    except AttributeError as error:
        raise DetrtError(
            f"{source} does not run on this torchvision: {error}. Where it does run, save its weights alone: "
            "torch.save(model.state_dict(), FILE)"
        ) from error
    heads = model.roi_heads
    pooled = pool_on_canvas(heads.box_roi_pool, features, torch.tensor([[0.0, 0, 99, 99]]), (256, 256))
    logits, _ = heads.box_predictor(heads.box_head(pooled))
    return int(logits.shape[1])


@torch.no_grad()
def _converts_to_rgb(backbone: nn.Module, own_pixels: Callable[[Tensor], Tensor], change: Callable[[], None]) -> bool:
    """Makes the `change`, and tells whether RGB now gives the features that its `own_pixels` gave before."""
    pixels = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    try:
        before, *_ = features_of(backbone, own_pixels(pixels)).values()
        change()
        after, *_ = features_of(backbone, pixels).values()
    except RuntimeError:
        return False
    return before.shape == after.shape and not (after - before).abs().max() > 1e-3 * before.abs().max()


class LoadedFasterRCNN(LoadedModel):
    family = FAMILY.name
    has_background = FAMILY.has_background

    model: FasterRCNN
    own_call: OwnCall | None = None  # of the user's live model
    skipped_levels = 0  # that the RPN leaves out

    def __init__(self, model: FasterRCNN, source: str) -> None:
        self.model = model.eval()
        self.source = source
        self.resize = rule_of(model)
        self.mean = tuple(map(float, model.transform.image_mean))
        self.std = tuple(map(float, model.transform.image_std))
        self.score_threshold = float(model.roi_heads.score_thresh)
        stem = grey_stem(model.backbone)
        if stem and not _converts_to_rgb(model.backbone, luma_of, partial(give_luma, stem)):
            raise DetrtError(f"{source} cannot be given grey frames: it does not begin with one plain convolution.")
        self.channels = 1 if takes_luma(model) else 3  # that it was trained on
        classes = _count_classes(model, source)
        if classes < 2:
            raise DetrtError(f"{source} has only the background class. Train it with num_classes = classes + 1.")
        self.labels = ["background", *(f"class_{i}" for i in range(1, classes))]

    @property
    def _rpn_levels(self) -> int:
        return len(self.model.rpn.anchor_generator.num_anchors_per_location())

    def take_colours(self, colours: Colours) -> None:
        """Normalises with `colours`. A network that took BGR has its weights reordered to take RGB."""
        rgb = colours.for_channels(3).in_rgb_order()
        self.mean = self.model.transform.image_mean = rgb.mean
        self.std = self.model.transform.image_std = rgb.std
        backbone = self.model.backbone
        if colours.bgr and not _converts_to_rgb(
            backbone, lambda rgb: rgb.flip(1), partial(swap_red_and_blue, backbone)
        ):
            raise DetrtError(f"{self.source} cannot be made to take BGR: it does not begin with one convolution.")

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        return FixedFasterRCNN(self.model, len(self.labels), canvas, ops)

    def trim(self, choices: Choices) -> None:
        skip = choices.given("rpn_skip", 0)
        if not skip:
            return
        if skip >= self._rpn_levels:
            raise DetrtError(
                f"--rpn-skip is {skip}, but the RPN of {self.source} has {self._rpn_levels} level(s). Skip fewer."
            )
        generator = self.model.rpn.anchor_generator
        generator.sizes = generator.sizes[skip:]
        generator.aspect_ratios = generator.aspect_ratios[skip:]
        generator.cell_anchors = generator.cell_anchors[skip:]
        self.skipped_levels = skip

    def ladders(self, given: Levers) -> Ladders:
        rpn = self.model.rpn
        return rpn_ladders(rpn.pre_nms_top_n(), rpn.post_nms_top_n(), self._rpn_levels, given)

    def own_settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        return settings_to_save(self.model, shared)

    def require_same_as_live(self, frames: Iterable[Image]) -> None:
        if self.own_call:
            self.own_call.require_same_result(frames)

    def predict(self, pixels: Tensor, size: Size) -> Prediction:
        settle_ties(self.model)
        heads = self.model.roi_heads
        images = ImageList(pixels, [size[::-1]])
        features = features_of(self.model.backbone, pixels)
        proposals, _ = self.model.rpn(images, rpn_features(features, self._rpn_levels))
        pool_on_canvas(heads.box_roi_pool, features, proposals[0][:1], (pixels.shape[3], pixels.shape[2]))
        (found,), _ = heads(features, proposals, images.image_sizes)
        return Prediction(found["boxes"], found["scores"], found["labels"])
