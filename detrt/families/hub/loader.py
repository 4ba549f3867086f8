"""Loads one of transformers' detectors, with its image processor."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detrt.core.canvas import ResizeRule, Size
from detrt.core.errors import DetrtError
from detrt.core.options import show
from detrt.export import hub
from detrt.export.checkpoints import Checkpoint, State
from detrt.export.colours import Colours
from detrt.export.live import call_as_detr, evaluating, note_unchecked_wrapper, plain_copy, refuse_own_steps
from detrt.export.loaded import LoadedModel
from detrt.export.saved import LABELS_KEY
from detrt.families.hub import library, processing
from detrt.families.hub.architectures import ARCHITECTURES, side_multiple
from detrt.families.hub.loaded import MODEL_KEY, PROCESSOR_KEY, LoadedHubModel
from detrt.families.identify import unsupported
from detrt.families.loader import Loader

_CLASS_HEAD = re.compile(r"(^|\.)(class_embed(\.0)?|class_labels_classifier)\.weight$")


class HubLoader(Loader):
    def is_detector(self, part: nn.Module) -> bool:
        model_type = getattr(getattr(part, "config", None), "model_type", None)
        return model_type in ARCHITECTURES and isinstance(part, library.model_class(part.config))

    def count_classes(self, state: State) -> int | None:
        head = next((tensor for name, tensor in state.items() if _CLASS_HEAD.search(name)), None)
        has_no_object_slot = any("model.encoder.layernorm." in name for name in state)  # Table Transformer
        return None if head is None else len(head) - has_no_object_slot

    def settings_of(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        files = configuration["files"]
        texts = {MODEL_KEY: files[hub.MODEL_FILE], PROCESSOR_KEY: files.get(hub.PROCESSOR_FILE)}
        return {key: json.dumps(content) for key, content in texts.items() if content}

    def from_checkpoint(self, checkpoint: Checkpoint) -> LoadedModel:
        self._refuse_masks(checkpoint.state)
        return super().from_checkpoint(checkpoint)

    def _refuse_masks(self, state: State) -> None:
        if relative := self.family.relative_among(state):
            raise unsupported(self.source, relative)

    def from_state(self, state: State) -> LoadedHubModel:
        if MODEL_KEY not in self.choices.saved:
            raise DetrtError(
                f"{self.source} holds the weights of one of transformers' detectors, but not its configuration. "
                f"Name the model or the folder that it started from: detrt export HUB_ID --weights {self.source}"
            )
        config = library.configuration_from(json.loads(self.choices.saved[MODEL_KEY]), self.source)
        classes = self.count_classes(state)
        if classes and classes != config.num_labels:
            config.num_labels = classes
        return self._with_processor(library.model_from(config, state, self.source))

    def from_live(self, model: nn.Module, detector: nn.Module, weights: Checkpoint | None) -> LoadedModel:
        """A copy of the detector itself is traced, with whatever was changed on it."""
        if not self.is_detector(detector):
            raise DetrtError(
                f"The {type(detector).__name__} is none of transformers' models for object detection. "
                "Load it with AutoModelForObjectDetection."
            )
        self._refuse_masks(model.state_dict())
        self.choices.learn({MODEL_KEY: detector.config.to_json_string(False), PROCESSOR_KEY: _processor_of(detector)})
        if weights:
            loaded = self.from_checkpoint(weights)
            assert isinstance(loaded, LoadedHubModel)
        else:
            loaded = self._with_processor(plain_copy(detector).cpu().float().eval())
            loaded.take_labels(detector.config.id2label)
        if model is not detector:
            self._require_plain_wrapper(model, detector, loaded)
        return loaded

    def _require_plain_wrapper(self, model: nn.Module, detector: nn.Module, loaded: LoadedHubModel) -> None:
        width, height = loaded.framing(loaded.canvas_for(None)).size
        pixels = torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(0))
        with evaluating(model):
            wrapped = call_as_detr(model, pixels)
            plain = call_as_detr(detector, pixels)
        if wrapped is None or plain is None:
            note_unchecked_wrapper(model, self.choices)
        elif not all(
            a.shape == b.shape and torch.allclose(a, b, atol=1e-4) for a, b in zip(wrapped, plain, strict=True)
        ):
            raise refuse_own_steps(model, "its scores or boxes are not those of the detector inside it")

    def _with_processor(self, model: Any) -> LoadedHubModel:
        config = model.config
        if getattr(config.backbone_config, "num_channels", 3) != 3:
            raise DetrtError(
                f"{self.source} takes {config.backbone_config.num_channels} channels, and detrt gives it 3."
            )
        library.use_plain_attention(model)
        if getattr(config, "anchor_image_size", None):  # anchors are then made for the size that is exported
            config.anchor_image_size = None

        saved = self.choices.saved.get(PROCESSOR_KEY)
        if saved:
            processor = library.processor_from(json.loads(saved), config, self.source)
        else:
            processor = library.usual_processor(config)
        states_colours = bool(saved) and processor.do_rescale
        processor.do_rescale = True  # if it was off, the data loader divided by 255, or so it is assumed

        own_rule = processing.resize_rule(processor, self.source)
        rule = self._resize_rule(own_rule, side_multiple(config), is_stated=bool(saved))
        loaded = LoadedHubModel(model, processor, self._selection(processor, model), rule, self.source)
        loaded.has_fixed_stretch = bool(self.choices.given("stretch"))
        self._take_padding(loaded, own_rule or rule)
        own = Colours(tuple(self.choices.given("mean", loaded.mean)), tuple(self.choices.given("std", loaded.std)))
        loaded.take_colours(self.choices.colours(own.for_channels(3), stated=states_colours))
        return loaded

    def _resize_rule(self, own: ResizeRule | None, multiple: int, is_stated: bool) -> ResizeRule:
        is_certain = bool(own and (is_stated or own.stretch))
        if own and LABELS_KEY in self.choices.saved:  # `finetune` saves its own sizes beside the processor
            own = replace(own, stretch=None)
            is_certain = False
        rule = self.choices.resize(own or hub.STANDARD_RESIZE, certain=is_certain, scales_stretch=multiple)
        if not rule.stretch:
            return rule
        if not is_stated and not self.choices.given("stretch") and not self.choices.given("short_side"):
            self.choices.assumed["stretch"] = "x".join(map(show, rule.stretch))
        if any(side % multiple for side in rule.stretch):
            raise DetrtError(
                f"{self.source} takes only sides that are multiples of {multiple}, not "
                f"{rule.stretch[0]}x{rule.stretch[1]}. Give such a size with --stretch."
            )
        return rule

    def _take_padding(self, loaded: LoadedHubModel, own_rule: ResizeRule) -> None:
        """The processor's fixed sizes, which grow and shrink with the frames."""
        rule = loaded.resize
        limit = processing.size_limit(loaded.processor)
        padded = processing.padded_size(loaded.processor)
        if own_rule.stretch and padded not in (None, own_rule.stretch):
            raise DetrtError(
                f"The image processor of {self.source} stretches frames and then pads them, which detrt cannot "
                "reproduce. Remove its pad_size, or give it a max_height and a max_width."
            )
        if rule.stretch:
            return
        if not padded and not ARCHITECTURES[loaded.model.config.model_type].reads_mask:
            raise DetrtError(
                f"{self.source} would take a canvas's padding for a part of the picture, so it needs one size for "
                "all frames. Give that with --stretch WxH, or give its image processor a pad_size."
            )
        scale = max(rule.short_side / own_rule.short_side, rule.long_side / own_rule.long_side)
        loaded.size_limit = _scaled(limit, scale)
        loaded.padded_size = _scaled(padded, scale)

    def _selection(self, processor: Any, model: Any) -> processing.Selection:
        config = model.config
        slots = next(len(tensor) for name, tensor in model.state_dict().items() if _CLASS_HEAD.search(name))
        selection = processing.selection(processor, config.num_queries, slots)
        has_no_object_slot = slots > config.num_labels
        if selection.softmax != has_no_object_slot or not getattr(config, "use_focal_loss", True):
            usual = ARCHITECTURES[config.model_type]
            raise DetrtError(
                f"{self.source} scores its classes in another way than its {type(processor).__name__} reads them. "
                f"detrt exports a {usual.title} with a {usual.processor}, and the loss that goes with it."
            )
        return selection


def _scaled(size: Size | None, scale: float) -> Size | None:
    return (round(size[0] * scale), round(size[1] * scale)) if size else None


def _processor_of(detector: Any) -> str | None:
    """The settings that lie where a live model was loaded from, if this machine has them."""
    origin = detector.config.name_or_path
    if not origin:
        return None
    path = hub.local_file(Path(origin) if Path(origin).is_dir() else origin, hub.PROCESSOR_FILE)
    return path.read_text() if path else None
