"""Loads a DETR of transformers or of the original repository."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detrt.export import hub
from detrt.export.checkpoints import Checkpoint, State, renamed
from detrt.export.colours import Colours
from detrt.export.live import (
    call_as_detr,
    evaluating,
    note_unchecked_wrapper,
    noting_calls,
    plain_copy,
    refuse_own_steps,
)
from detrt.export.loaded import LoadedModel
from detrt.families.detr.loaded import LoadedDetr, LoadedPanopticDetr
from detrt.families.detr.mask_head import PanopticDetr
from detrt.families.detr.weights import build_detr, is_dilated, transformers_settings
from detrt.families.loader import Loader

_HEADS = {"class_labels_classifier", "class_embed", "bbox_attention"}  # children that mark the detector
_PROBE_WIDTH = 160
_PROBE_HEIGHT = 128


class DetrLoader(Loader):
    def own_tensors(self, state: State) -> State:
        if any(re.search(r"\bdetr\.", name) for name in state):  # a panoptic one has its mask head beside its detector
            state = renamed(state, {r"\b(bbox_attention|mask_head)\.": r"detr.\1."})
        return super().own_tensors(state)

    def is_detector(self, part: nn.Module) -> bool:
        return any(name in _HEADS for name, _ in part.named_children())

    def count_classes(self, state: State) -> int | None:
        """Without the no-object slot."""
        head = state.get("class_labels_classifier.weight", state.get("class_embed.weight"))
        return None if head is None else len(head) - 1

    def settings_of(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        return transformers_settings(configuration, self.source)

    def is_saved_by_transformers(self, state: State) -> bool:
        return any("class_labels_classifier" in name for name in state)

    def from_state(self, state: State) -> LoadedDetr:
        choices = self.choices
        model, architecture = build_detr(state, self.source, choices)
        saved_rule = choices.saved.get("resize_rule")
        rule = choices.resize(saved_rule or hub.STANDARD_RESIZE, certain=saved_rule is not None)
        if isinstance(model, PanopticDetr):
            loaded: LoadedDetr = LoadedPanopticDetr(model, self.source, rule)
        else:
            loaded = LoadedDetr(model, self.source, rule)
        loaded.architecture = architecture
        if rule == saved_rule:
            loaded.size_limit = choices.saved.get("size_limit")
        loaded.take_colours(choices.colours(Colours(loaded.mean, loaded.std), stated=choices.has_image_processor))
        return loaded

    def from_live(self, model: nn.Module, detector: nn.Module, weights: Checkpoint | None) -> LoadedModel:
        is_transformers = hasattr(getattr(detector, "config", None), "to_dict")
        configuration = detector.config.to_dict() if is_transformers else {}
        self.choices.learn(self.settings_of(configuration) if is_transformers else _settings_in_layers(detector))
        if weights:
            self.choices.learn(weights.saved)
        loaded = replace(self, source=type(detector).__name__).from_checkpoint(Checkpoint(detector.state_dict()))
        assert isinstance(loaded, LoadedDetr)

        is_the_checks_reference = is_transformers and detector is model and not weights
        if not is_the_checks_reference:
            self._require_same_outputs(model, detector, loaded)
        if weights:  # the live model has other weights, and perhaps other classes
            return self.from_checkpoint(weights)
        loaded.source = self.source
        loaded.take_labels(configuration.get("id2label"))
        if is_transformers:
            loaded.original = plain_copy(detector).cpu().float().eval()
        return loaded

    def _require_same_outputs(self, model: nn.Module, detector: nn.Module, loaded: LoadedDetr) -> None:
        """Compares every query's scores and box, so the frame need not show anything."""
        ours = loaded.model
        pixels = torch.randn(1, 3, _PROBE_HEIGHT, _PROBE_WIDTH, generator=torch.Generator().manual_seed(0))
        with evaluating(model), evaluating(ours), noting_calls(detector) as called:
            result = call_as_detr(model, pixels.flip(1) if loaded.took_bgr else pixels)
            logits, boxes = ours.predict(pixels, torch.tensor([[_PROBE_WIDTH, _PROBE_HEIGHT]]))
        if result is None or not called:  # a wrapper that holds several may call another
            note_unchecked_wrapper(model, self.choices)
            return

        parameter = next(model.parameters())
        tolerance = 1e-3 if parameter.is_cpu and parameter.dtype == torch.float32 else 0.05

        def agree(own: Tensor, expected: Tensor) -> bool:
            return own.shape == expected.shape and bool(torch.allclose(own, expected, atol=tolerance))

        own_logits, own_boxes = (tensor.float().cpu() for tensor in result)
        if not (agree(own_logits.softmax(-1), logits.softmax(-1)) and agree(ours.as_cxcywh(own_boxes), boxes)):
            raise refuse_own_steps(model, "its scores or boxes are not those of a plain DETR with its weights")


def _settings_in_layers(model: nn.Module) -> dict[str, Any]:
    """For the original repository's DETR, which has no configuration."""
    settings: dict[str, Any] = {"dilation": is_dilated(model)}
    attentions = [part for part in model.modules() if isinstance(part, nn.MultiheadAttention)]
    if attentions:
        settings["nheads"] = attentions[0].num_heads
    return settings
