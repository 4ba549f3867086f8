"""One of transformers' detectors, with its image processor."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from detrt.core.canvas import ResizeRule, Size, round_canvas
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.export.backbones import swap_red_and_blue
from detrt.export.colours import Colours
from detrt.export.layers import Normalize
from detrt.export.loaded import LoadedModel, Prediction
from detrt.export.ops import Operators
from detrt.export.queries import Suppressed, decoder_ladders, kept_layers
from detrt.export.settings import Choices
from detrt.families.hub import FAMILY, processing
from detrt.families.hub.architectures import ARCHITECTURES, side_multiple
from detrt.families.hub.network import FixedHubModel, Framing
from detrt.families.hub.processing import Selection
from detrt.tuning.levers import Ladders, Levers

log = logging.getLogger(__name__)

# The contents of config.json and preprocessor_config.json, in a saved configuration.
MODEL_KEY = "detrt_transformers_model"
PROCESSOR_KEY = "detrt_transformers_processor"


class LoadedHubModel(LoadedModel):
    family = FAMILY.name
    takes_any_stretch = True

    model: Any
    nms_iou: float | None = None
    has_fixed_stretch = False  # whether the user gave it, so that no canvas may change it
    is_trimmed = False

    def __init__(self, model: nn.Module, processor: Any, selection: Selection, resize: ResizeRule, source: str) -> None:
        self.model = model
        self.processor = processor
        self.selection = selection
        self.resize = resize
        self.source = source
        config = self.model.config
        self.architecture = ARCHITECTURES[config.model_type].title
        self.labels = [f"class_{index}" for index in range(config.num_labels)]
        own = processing.colours(processor)
        self.mean = own.mean
        self.std = own.std
        self.side_multiple = side_multiple(config)
        self.padded_size: Size | None = None  # in training, if every frame had the same

    def take_colours(self, colours: Colours) -> None:
        """Normalises with `colours`, as its processor then does too. One that took BGR is reordered to take RGB."""
        if colours == Colours(self.mean, self.std):
            return
        rgb = colours.in_rgb_order()
        self.mean = self.processor.image_mean = rgb.mean
        self.std = self.processor.image_std = rgb.std
        self.processor.do_rescale = self.processor.do_normalize = True
        self.processor.rescale_factor = 1 / 255
        if colours.bgr:
            for layer in self.model.modules():  # DEIMv2 on DINOv3 has two that read the frame
                if isinstance(layer, nn.Conv2d) and layer.in_channels == 3:
                    swap_red_and_blue(layer)

    def canvas_for(self, frame: Size | None) -> Size:
        return round_canvas(self.padded_size) if self.padded_size else super().canvas_for(frame)

    def fit_to(self, canvas: Size) -> None:
        """A model that stretches its frames has no padding, so another canvas means another size to stretch them to."""
        stretch = self.resize.stretch
        if not stretch or canvas == round_canvas(stretch):
            return
        if self.has_fixed_stretch:
            raise DetrtError(
                f"{self.source} stretches every frame to --stretch, which is its canvas. Leave out --size."
            )
        width, height = (side // self.side_multiple * self.side_multiple for side in canvas)
        if not (width and height):
            raise DetrtError(f"{self.source} needs a canvas of at least {self.side_multiple} pixels a side.")
        log.info("Stretching frames to %dx%d, where its image processor has %dx%d.", width, height, *stretch)
        short_side, long_side = sorted((width, height))
        self.resize = replace(self.resize, stretch=(width, height), short_side=short_side, long_side=long_side)

    def framing(self, canvas: Size) -> Framing:
        if self.resize.stretch:
            return Framing(self.resize.stretch, is_masked=False, boxes_span_padding=True)
        width, height = (-(-side // self.side_multiple) * self.side_multiple for side in self.padded_size or canvas)
        reads_mask = ARCHITECTURES[self.model.config.model_type].reads_mask
        return Framing((width, height), reads_mask, boxes_span_padding=bool(self.padded_size))

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        model = FixedHubModel(self.model, Normalize(self.mean, self.std), self.framing(canvas), self.selection)
        if self.nms_iou is None:
            return model
        return Suppressed(model, len(self.labels), self.selection.detections, float(self.nms_iou), ops)

    def trim(self, choices: Choices) -> None:
        self.nms_iou = choices.given("nms_iou")
        most = self.selection.detections
        detections = choices.given("detections", most)
        if detections > most:
            raise DetrtError(
                f"--detections is {detections}, but the image processor of {self.source} gives {most}. "
                "Choose at most that."
            )
        self.selection = replace(self.selection, detections=detections)
        decoder = self.model.model.decoder
        layers = kept_layers(choices, self._depth, self.source)
        self.is_trimmed = layers < self._depth
        if self.is_trimmed:
            del decoder.layers[layers:]
            if hasattr(decoder, "eval_idx"):  # the layer whose result D-FINE gives
                decoder.eval_idx = layers - 1

    @property
    def _depth(self) -> int:
        decoder = self.model.model.decoder
        return int(getattr(decoder, "eval_idx", len(decoder.layers) - 1)) + 1

    def ladders(self, given: Levers) -> Ladders:
        return decoder_ladders(self._depth, given)

    def own_settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        return {MODEL_KEY: self.model.config.to_json_string(False), PROCESSOR_KEY: self.processor.to_json_string()}

    def pixels(self, frame: Image, size: Size, canvas: Size) -> Tensor:
        """By its own processor. That chooses the size too, unless the user or the canvas has chosen another."""
        settings: dict[str, Any] = {"do_resize": size_of(frame) != size}
        own_rule = processing.resize_rule(self.processor, self.source)
        if not own_rule or own_rule.scaled(size_of(frame)) != size:
            settings["size"] = {"width": size[0], "height": size[1]}
        width, height = self.framing(canvas).size
        settings |= {"do_pad": True, "pad_size": {"width": width, "height": height}}
        rgb = torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1)
        return self.processor(rgb, input_data_format="channels_first", return_tensors="pt", **settings)["pixel_values"]

    def predict(self, pixels: Tensor, size: Size) -> Prediction:
        """As transformers' manual does, with the processor's own post-processing."""
        framing = self.framing((pixels.shape[3], pixels.shape[2]))
        mask = torch.zeros_like(pixels[:, 0], dtype=torch.long)
        mask[:, : size[1], : size[0]] = 1
        outputs = self.model(pixel_values=pixels, pixel_mask=mask, return_dict=True)
        span = framing.size if framing.boxes_span_padding else size
        found = processing.post_processed(self.processor, outputs, span, self.selection)
        if self.nms_iou is None:
            return found
        kept = batched_nms(found.xyxy, found.scores, found.classes, self.nms_iou)
        return Prediction(found.xyxy[kept], found.scores[kept], found.classes[kept])
