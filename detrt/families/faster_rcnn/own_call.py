"""What a real call of the user's Faster R-CNN does, with whatever was patched, hooked or wrapped on it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from detrt.core.canvas import ResizeRule
from detrt.core.detections import Detections, Image
from detrt.core.errors import DetrtError
from detrt.core.matching import SAME_PIXELS, compare
from detrt.export.colours import Colours
from detrt.export.grey import grey_stem, luma_of
from detrt.export.live import evaluating, for_model, note_unchecked_wrapper, refuse_own_steps
from detrt.export.settings import Choices
from detrt.families.faster_rcnn.instance_heads import boxes_only
from detrt.families.faster_rcnn.network import features_of

log = logging.getLogger(__name__)

_PROBE_HEIGHT = 96
_PROBE_WIDTH = 128
_BLACK = torch.zeros(3, _PROBE_HEIGHT, _PROBE_WIDTH)
_ENOUGH_MATCHES = 20

# The ways to hand a model one image [C, H, W].
_CONVENTIONS: tuple[Callable[[nn.Module, Tensor], Any], ...] = (
    lambda model, image: model([image]),
    lambda model, image: model(image[None]),
    lambda model, image: model([image], None),
    lambda model, image: model(image),
)


class _BackboneReachedError(Exception):
    """Ends a call as soon as its preprocessing is done."""


def rule_of(model: FasterRCNN) -> ResizeRule:
    transform = model.transform
    if not isinstance(transform, GeneralizedRCNNTransform):
        raise refuse_own_steps(model, f"its transform is a {type(transform).__name__}")
    if transform.fixed_size:
        width, height = map(int, transform.fixed_size)
        return ResizeRule("torchvision", min(width, height), max(width, height), (width, height))
    sizes = transform.min_size if isinstance(transform.min_size, list | tuple) else [transform.min_size]
    if not (sizes[-1] and transform.max_size):
        raise DetrtError(
            f"The model's transform has min_size {sizes[-1]} and max_size {transform.max_size}, so it gives frames "
            "no size. Set both to the sizes that it was trained with."
        )
    return ResizeRule("torchvision", int(sizes[-1]), int(transform.max_size))


def standard_transform(rule: ResizeRule, colours: Colours) -> GeneralizedRCNNTransform:
    return GeneralizedRCNNTransform(
        rule.short_side, rule.long_side, list(colours.mean), list(colours.std), fixed_size=rule.stretch
    ).eval()


def _detections(result: Any) -> Detections:
    found = result if isinstance(result, dict) else result[0]
    boxes, scores, classes = (torch.as_tensor(found[name]).cpu() for name in ("boxes", "scores", "labels"))
    return Detections(boxes.float().numpy(), scores.float().numpy(), classes.int().numpy())


class OwnCall:
    """Calls the user's object itself: a copy would still reach the original through a patch's closure."""

    def __init__(self, model: nn.Module, detector: FasterRCNN, choices: Choices) -> None:
        self._model = model
        self._detector = detector
        self._choices = choices
        self.rule = rule_of(detector)
        self._channels = 1 if grey_stem(detector.backbone) else 3  # of the backbone's input
        self._takes_grey = False  # whether the call does too, rather than RGB
        with evaluating(model):
            self._find_convention()
            self._settle_channels()
            self.colours = self._measure_colours()
            self._require_standard_pixels()
        if self.colours.bgr and choices.given("channel_order") is None:
            log.warning(
                "The %s reverses a frame's channels, and is assumed to take RGB. "
                "If it takes OpenCV's frames, which are BGR, add --channel-order bgr.",
                type(self._model).__name__,
            )

    def _call(self, rgb: Tensor) -> Any:
        image = luma_of(rgb) if self._takes_grey else rgb
        return self._convention(self._model, for_model(image, self._detector))

    def _backbone_input(self, rgb: Tensor) -> Tensor | None:
        """[C, H, W], or None if the call does not get so far."""
        seen = []

        def stop(backbone: nn.Module, inputs: tuple[Tensor]) -> None:
            seen.append(inputs[0][0].double().cpu())
            raise _BackboneReachedError

        with self._detector.backbone.register_forward_pre_hook(stop, prepend=True), suppress(Exception):
            self._call(rgb)
        return seen[0] if seen else None

    def _find_convention(self) -> None:
        """If a wrapper takes no image in any usual way, the detector inside it is called."""
        wrapper = self._model
        grey_or_not = (False, True) if self._channels == 1 else (False,)
        for model in wrapper, self._detector:
            for convention, takes_grey in product(_CONVENTIONS, grey_or_not):
                self._model = model
                self._convention = convention
                self._takes_grey = takes_grey
                if self._backbone_input(_BLACK) is not None:
                    if model is not wrapper:
                        note_unchecked_wrapper(wrapper, self._choices)
                    return
        raise refuse_own_steps(self._detector, f"it cannot be called with a list of {self._channels}-channel images")

    def _settle_channels(self) -> None:
        """A model of one channel is called with grey frames, unless it makes RGB grey itself."""
        if self._channels == 1 and not self._gets_its_channels():
            self._takes_grey = True
        if not self._gets_its_channels():
            raise DetrtError(
                f"The backbone of the {type(self._model).__name__} takes {self._channels} channel(s), but a call gives "
                "it another number. Build the model with an image_mean and an image_std of one number for each."
            )

    def _gets_its_channels(self) -> bool:
        pixels = self._backbone_input(_BLACK)
        return pixels is not None and len(pixels) == self._channels

    def _measure_colours(self) -> Colours:
        """From what the backbone gets for a black frame; and for a red, a green and a blue one, or else a white one."""
        shades = torch.cat([torch.zeros(1, 3), torch.eye(3) if self._channels == 3 else torch.ones(1, 3)])
        flat = shades[..., None, None].expand(-1, -1, _PROBE_HEIGHT, _PROBE_WIDTH)
        inputs = [self._backbone_input(image) for image in flat]
        corners = [pixels[:, 0, 0] for pixels in inputs if pixels is not None and len(pixels) == self._channels]
        if len(corners) < len(flat):
            raise refuse_own_steps(self._model, "some frames do not reach its backbone")
        black, *primaries = corners
        gains = torch.stack(primaries) - black  # [the frame's channel, the network's]
        bgr = bool(gains[-1, 0].abs() > gains[0, 0].abs())
        std = 1 / (gains.flip(0) if bgr else gains).diagonal()
        mean = 0 - black * std
        if not (std.isfinite() & (std > 0)).all():
            raise refuse_own_steps(self._model, "it changes a frame's colours by more than a mean and a deviation")

        transform = self._detector.transform
        stated = Colours(tuple(map(float, transform.image_mean)), tuple(map(float, transform.image_std)), bgr)
        rounding = max(1e-4, 8 * torch.finfo(next(self._detector.parameters()).dtype).eps)
        if len(stated.mean) == len(stated.std) == self._channels:
            stated_numbers = mean.new_tensor([stated.mean, stated.std])
            if torch.allclose(torch.stack([mean, std]), stated_numbers, rtol=rounding):
                return stated
        return Colours(tuple(mean.tolist()), tuple(std.tolist()), bgr)

    def _standard_input(self, image: Tensor) -> Any:
        """The `ImageList` that torchvision's own transform makes, with the colours that were measured."""
        transform = standard_transform(self.rule, self.colours)
        transform.size_divisible = self._detector.transform.size_divisible
        if self.colours.is_grey:
            image = luma_of(image)
        return transform([image.flip(0) if self.colours.bgr else image])[0]

    def _require_standard_pixels(self) -> None:
        """A frame of smooth ramps shows another size, a flip, a crop or a curve, but not another resize filter."""
        ramps = torch.linspace(0, 1, _PROBE_HEIGHT), torch.linspace(0, 1, _PROBE_WIDTH)
        down, across = torch.meshgrid(*ramps, indexing="ij")
        image = torch.stack([down, across, 0.2 + down * across / 2]) * self.colours.pixel_range
        own = self._backbone_input(image)
        expected = self._standard_input(image).tensors[0].double()
        tolerance = 0.02 * self.colours.pixel_range / min(self.colours.std)
        if own is None or own.shape != expected.shape or not torch.allclose(own, expected, atol=tolerance):
            raise refuse_own_steps(self._model, "it does more to a frame than scale and normalise it")

    def _standard_result(self, image: Tensor) -> Detections:
        """The steps that the export reproduces."""
        images = self._standard_input(image)
        features = features_of(self._detector.backbone, images.tensors)
        proposals, _ = self._detector.rpn(images, features, None)
        try:
            found, _ = boxes_only(self._detector.roi_heads)(features, proposals, images.image_sizes, None)
        except Exception as error:  # the user's own code, which may need the masks
            raise refuse_own_steps(self._detector, f"its roi_heads give no boxes alone ({error!r})") from error
        transform = standard_transform(self.rule, self.colours)
        return _detections(transform.postprocess(found, images.image_sizes, [image.shape[1:]]))

    def require_same_result(self, frames: Iterable[Image]) -> None:
        heads = self._detector.roi_heads
        tolerance = replace(SAME_PIXELS, min_score=heads.score_thresh + SAME_PIXELS.score)
        pairs = []
        with evaluating(self._model):
            for frame in frames:
                rgb = torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1) / 255 * self.colours.pixel_range
                try:
                    own = _detections(self._call(rgb))
                except Exception as error:  # the user's own code, with a result of its own
                    log.debug("Calling the %s: %r", type(self._model).__name__, error)
                    note_unchecked_wrapper(self._model, self._choices)
                    return
                pairs.append((own, self._standard_result(for_model(rgb, self._detector))))
                agreement = compare(pairs, tolerance, heads.detections_per_img)
                if agreement.matched >= _ENOUGH_MATCHES:
                    break
        if pairs and agreement.share < tolerance.share:
            raise refuse_own_steps(self._model, f"against a real call of it, {agreement}")
