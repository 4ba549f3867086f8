"""Loads a torchvision Faster R-CNN, or the one inside a Mask or Keypoint R-CNN."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from detrt.core.canvas import ResizeRule
from detrt.core.errors import DetrtError
from detrt.core.options import show
from detrt.export.checkpoints import Checkpoint, State, load_strictly, renamed
from detrt.export.colours import Colours
from detrt.export.live import plain_copy, settle_pruning
from detrt.export.loaded import LoadedModel
from detrt.export.saved import LABELS_KEY, STRETCH_KEY
from detrt.families.faster_rcnn import FOREIGN
from detrt.families.faster_rcnn.instance_heads import box_tensors, boxes_only, have_same_heads, kinds_among, title_of
from detrt.families.faster_rcnn.loaded import LoadedFasterRCNN
from detrt.families.faster_rcnn.own_call import OwnCall, standard_transform
from detrt.families.faster_rcnn.weights import CLASS_WEIGHTS, OLD_NAMES, build_faster_rcnn
from detrt.families.identify import unsupported
from detrt.families.loader import Loader

log = logging.getLogger(__name__)

# Attributes that later releases of torchvision added, with the values that keep the earlier behaviour.
_ADDED_LATER: dict[type, dict[str, Any]] = {
    GeneralizedRCNNTransform: {"fixed_size": None, "size_divisible": 32, "_skip_resize": False},
    RegionProposalNetwork: {"score_thresh": 0.0},
    MultiScaleRoIAlign: {"canonical_scale": 224, "canonical_level": 4},
    FrozenBatchNorm2d: {"eps": 0.0},
}


def _are_close(saved: Any, own: Any) -> bool:
    try:
        return bool(np.allclose(saved, own, atol=1e-4))
    except (TypeError, ValueError):  # a checkpoint may hold anything under these names
        return False


class FasterRCNNLoader(Loader):
    def is_detector(self, part: nn.Module) -> bool:
        return isinstance(part, FasterRCNN)

    def count_classes(self, state: State) -> int | None:
        """With the background."""
        return len(state[CLASS_WEIGHTS]) if CLASS_WEIGHTS in state else None

    def complete_pickled(self, model: nn.Module) -> None:
        for part in model.modules():
            for kind, attributes in _ADDED_LATER.items():
                if isinstance(part, kind):
                    vars(part).update(attributes | vars(part))
            if isinstance(part, AnchorGenerator) and part.cell_anchors is None:
                part.cell_anchors = AnchorGenerator(part.sizes, part.aspect_ratios).cell_anchors

    def from_state(self, state: State) -> LoadedModel:
        self._require_torchvisions(state)
        model, architecture = build_faster_rcnn(state, self.source, self.choices)
        loaded = LoadedFasterRCNN(model, self.source)
        loaded.architecture = architecture
        own_colours = Colours(loaded.mean, loaded.std)
        loaded.take_colours(self.choices.colours(own_colours, stated=False))
        self._say_what_is_taken(loaded, state)
        return loaded

    def from_live(self, model: nn.Module, detector: nn.Module, weights: Checkpoint | None) -> LoadedModel:
        if not isinstance(detector, FasterRCNN):
            self._require_torchvisions(detector.state_dict())
            raise DetrtError(
                f"The {type(detector).__name__} has a Faster R-CNN's tensors, but holds no torchvision FasterRCNN. "
                "Export its weights alone: torch.save(model.state_dict(), FILE)"
            )
        state = self._load_weights(detector, weights) if weights else detector.state_dict()
        saved = self.choices.saved
        own_call = None
        if LABELS_KEY in saved:  # fine-tuning ran none of the model's own steps
            rule = ResizeRule("torchvision", saved["min_size"], saved["max_size"], saved.get(STRETCH_KEY))
            colours = Colours(tuple(saved["image_mean"]), tuple(saved["image_std"]))
        else:
            own_call = OwnCall(model, detector, self.choices)
            rule = own_call.rule
            colours = own_call.colours
            if weights:
                self._warn_of_other_transform(detector, rule, weights.saved)

        ours = plain_copy(detector).cpu().float()  # the caller's keeps its device, precision and mode
        ours.roi_heads = boxes_only(ours.roi_heads)
        ours.transform = standard_transform(self.choices.resize(rule, certain=True), colours)
        self._apply_given_limits(ours)
        loaded = LoadedFasterRCNN(ours, self.source)
        loaded.take_colours(self.choices.colours(colours, stated=False))  # it does not know its data loader
        if not self.choices.is_published:  # nothing was patched on a published model
            loaded.own_call = own_call
        self._say_what_is_taken(loaded, state)
        return loaded

    def _require_torchvisions(self, state: State) -> None:
        """Other libraries have an `rpn` too, with other parts."""
        if not any(re.search(r"\b(rpn\.head\.|roi_heads\.box_)", name) for name in state):
            raise unsupported(self.source, FOREIGN)

    def _say_what_is_taken(self, loaded: LoadedFasterRCNN, state: State) -> None:
        if kinds := kinds_among(state):
            left_out = " and ".join(f"{kind}s" for kind in kinds)
            log.warning(
                "%s is a %s. detrt takes its boxes, and leaves out its %s.", self.source, title_of(state), left_out
            )
        if loaded.channels == 1:
            log.info("%s takes one channel, so it will make each frame grey.", self.source)

    def _warn_of_other_transform(self, model: FasterRCNN, rule: ResizeRule, saved: Mapping[str, Any]) -> None:
        """The object's sizes and normalisation stand, though the checkpoint may have been trained with others."""
        own: dict[str, Any] = {}
        if not (self.choices.given("short_side") or self.choices.given("stretch")):
            own["min_size"] = rule.short_side
            if not self.choices.given("long_side"):
                own["max_size"] = rule.long_side
        own["image_mean"] = list(map(float, model.transform.image_mean))
        own["image_std"] = list(map(float, model.transform.image_std))
        differing = [name for name, value in own.items() if name in saved and not _are_close(saved[name], value)]
        if differing:
            log.warning(
                "%s was saved with %s, but the model that it is loaded into has %s, which is used. "
                "If the saved values are right, build the model with them.",
                self.source,
                ", ".join(f"{name} {show(saved[name])}" for name in differing),
                ", ".join(f"{name} {show(own[name])}" for name in differing),
            )

    def _apply_given_limits(self, model: FasterRCNN) -> None:
        given = self.choices.given
        rpn = model.rpn
        heads = model.roi_heads
        rpn._pre_nms_top_n["testing"] = given("candidates", rpn._pre_nms_top_n["testing"])
        rpn._post_nms_top_n["testing"] = given("proposals", rpn._post_nms_top_n["testing"])
        heads.detections_per_img = given("detections", heads.detections_per_img)
        heads.score_thresh = given("score_threshold", heads.score_thresh)
        heads.nms_thresh = given("nms_iou", heads.nms_thresh)

    def _load_weights(self, model: FasterRCNN, weights: Checkpoint) -> State:
        """Returns their tensors, which decide the number of classes. A fine-tuned checkpoint also brings its limits."""
        state = renamed(self.own_tensors(weights.state), OLD_NAMES)
        settle_pruning(model)
        has_same_heads = have_same_heads(model.state_dict(), state)
        if not has_same_heads:  # with other classes, or after fine-tuning. The boxes need neither's
            model.roi_heads = boxes_only(model.roi_heads)
        heads = model.roi_heads
        classes = self.count_classes(state)
        if classes and type(heads.box_predictor) is FastRCNNPredictor:
            layer = heads.box_predictor.cls_score
            if layer.out_features != classes:
                heads.box_predictor = FastRCNNPredictor(layer.in_features, classes).to(layer.weight)
        load_strictly(model, state if has_same_heads else box_tensors(state), self.source, "the model")

        saved = weights.saved
        if LABELS_KEY in saved:
            self.choices.learn(saved)
            model.rpn._pre_nms_top_n["testing"] = saved["rpn_pre_nms_top_n_test"]
            model.rpn._post_nms_top_n["testing"] = saved["rpn_post_nms_top_n_test"]
            heads.score_thresh = saved["box_score_thresh"]
            heads.nms_thresh = saved["box_nms_thresh"]
            heads.detections_per_img = saved["box_detections_per_img"]
        return state
