"""From whatever the user calls a model to a `Family`."""

import copy
import json
import logging
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch
import torchvision
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

from detrt.core.canvas import ResizeRule
from detrt.core.errors import DetrtError
from detrt.export import hub, live
from detrt.export.checkpoints import Checkpoint, State, load_strictly, read_checkpoint, renamed
from detrt.export.colours import Colours
from detrt.export.detr_weights import build_detr, transformers_settings
from detrt.export.factories import call_factory
from detrt.export.families import DetrFamily, Family, FasterRCNNFamily
from detrt.export.faster_rcnn_weights import OLD_NAMES, build_faster_rcnn
from detrt.export.identify import identify
from detrt.export.live_faster_rcnn import OwnCall, standard_transform
from detrt.export.panoptic import PanopticDetr
from detrt.export.panoptic_family import PanopticFamily
from detrt.export.saved import LABELS_KEY, OWN_ARCHITECTURE_KEY, STRETCH_KEY, names_in, settings_in
from detrt.export.settings import Choices
from detrt.families.names import HUB_ALIASES, TORCHVISION, Kind

log = logging.getLogger(__name__)

_FASTER_RCNN_CLASSES = "roi_heads.box_predictor.cls_score.weight"


def coco_labels() -> list[str]:
    return ["background", *torchvision.models.get_model_weights(next(iter(TORCHVISION))).DEFAULT.meta["categories"][1:]]


def load(kind: Kind, model: Any, weights: Path | None, allow_pickle: bool, choices: Choices) -> Family:
    if kind == "checkpoint":
        if weights:
            raise DetrtError(f"{model} is a checkpoint already, so it takes no --weights.")
        weights = Path(model)
    checkpoint = _read(weights, allow_pickle, choices) if weights else None
    source = weights.name if weights else Path(model).name if kind == "folder" else str(model)
    family = _load(kind, model, checkpoint, source, choices)
    family.take_labels(dict(enumerate(choices.saved.get(LABELS_KEY, ()))))
    if checkpoint:
        family.saved_names = checkpoint.names
    return family


def _read(path: Path, allow_pickle: bool, choices: Choices) -> Checkpoint:
    """With what a config.json beside it says, unless the file says otherwise."""
    checkpoint = read_checkpoint(path, allow_pickle, choices)
    neighbour = path.with_name("config.json")
    if LABELS_KEY in checkpoint.saved or not neighbour.is_file():
        return checkpoint
    try:
        content = json.loads(neighbour.read_bytes())
    except ValueError as error:
        log.warning("%s is not valid JSON (%s), so no settings are read from it.", neighbour, error)
        return checkpoint
    if not (isinstance(content, dict) and content.get("model_type") == "detr"):
        settings = settings_in(content)
    elif any("class_labels_classifier" in name for name in checkpoint.state) and path.suffix != ".pth":
        settings = transformers_settings(hub.read_configuration(path.parent), path.name)
    else:
        return checkpoint  # it describes another model
    checkpoint.saved = settings | checkpoint.saved
    checkpoint.names |= names_in(content, neighbour.name)
    return checkpoint


def _load(kind: Kind, model: Any, checkpoint: Checkpoint | None, source: str, choices: Choices) -> Family:
    if checkpoint:
        # A fine-tuned checkpoint knows its size better than MODEL does.
        is_complete = LABELS_KEY in checkpoint.saved and OWN_ARCHITECTURE_KEY not in checkpoint.saved
        if kind == "checkpoint" or is_complete:
            return _from_checkpoint(checkpoint, source, choices)
    if kind == "torchvision":
        return _from_torchvision(model, checkpoint, source, choices)
    if kind in ("hub", "folder"):
        return _from_pretrained(Path(model) if kind == "folder" else model, checkpoint, source, choices)
    if kind == "factory":
        classes = _count_classes(identify(checkpoint.state, source, choices)[1]) if checkpoint else None
        model = live.unwrapped(call_factory(model, classes)).eval()
    elif checkpoint:
        model = copy.deepcopy(live.unwrapped(model))  # the caller's keeps its weights
    return _from_live(model, source if checkpoint else "", choices, checkpoint)


def _count_classes(state: State) -> int | None:
    """As each library's `num_classes` counts them: with the background, but without no-object."""
    if _FASTER_RCNN_CLASSES in state:
        return len(state[_FASTER_RCNN_CLASSES])
    head = state.get("class_labels_classifier.weight", state.get("class_embed.weight"))
    return None if head is None else len(head) - 1


def _from_checkpoint(checkpoint: Checkpoint, source: str, choices: Choices, expected: str = "") -> Family:
    if checkpoint.model is not None:
        live.bring_up_to_date(checkpoint.model)
        return _from_live(checkpoint.model.eval(), source, choices)
    if OWN_ARCHITECTURE_KEY in checkpoint.saved:
        raise DetrtError(
            f"{source} was fine-tuned from an architecture of your own. Give the function that builds it: "
            f"detrt export package.module:function --weights {source}"
        )
    name, state = identify(checkpoint.state, source, choices)
    choices.learn(checkpoint.saved)
    model, title = (build_detr if name == "detr" else build_faster_rcnn)(state, source, choices)
    if expected not in (title, title.split()[0], ""):
        raise DetrtError(f"{source} is a {title}, not a {expected}. Export it alone: detrt export FILE -o model.onnx")
    log.info("%s is a %s.", source, title)

    family: Family
    if name == "faster_rcnn":
        family = FasterRCNNFamily(model, source)
    else:
        rule = choices.saved.get("resize_rule")
        kind = PanopticFamily if isinstance(model, PanopticDetr) else DetrFamily
        family = kind(model, source, choices.resize(rule or ResizeRule("detr"), certain=bool(rule)))
        if family.resize == rule:
            family.size_limit = choices.saved.get("size_limit")
    has_processor = "do_normalize" in choices.saved and choices.saved.get("do_rescale") is not False
    family.take_colours(choices.colours(Colours(family.mean, family.std), stated=has_processor))
    return family


def _from_torchvision(name: str, checkpoint: Checkpoint | None, source: str, choices: Choices) -> Family:
    if checkpoint:
        checkpoint.saved["model"] = name
        return _from_checkpoint(checkpoint, source, choices, TORCHVISION[name][0])
    published = torchvision.models.get_model_weights(name).DEFAULT
    try:
        if not Path(torch.hub.get_dir(), "checkpoints", Path(published.url).name).exists():
            urlopen(published.url, timeout=10).close()  # the download itself would wait without limit
        model = torchvision.models.get_model(name, weights=published)
    except OSError as error:
        raise DetrtError(
            f"Cannot download torchvision's weights for {name}: {error}. Fetch {published.url} on another "
            f"machine, and pass it on: detrt export {name} --weights FILE --labels coco -o model.onnx"
        ) from error
    choices.is_published = True
    family = _from_live(model, name, choices)
    family.labels = coco_labels()
    family.own_call = None  # nothing was patched on it
    return family


def _from_pretrained(repo: str | Path, checkpoint: Checkpoint | None, source: str, choices: Choices) -> Family:
    configuration = hub.read_configuration(repo)
    choices.learn(transformers_settings(configuration, source))
    if checkpoint:  # other weights may have another head, so the configuration's labels are not theirs
        return _from_checkpoint(checkpoint, source, choices, "DETR")
    choices.is_published = repo in [f"facebook/{alias}" for alias in HUB_ALIASES]
    family = _from_checkpoint(read_checkpoint(hub.weights(repo), False, choices), source, choices, "DETR")
    family.take_labels(configuration.get("id2label"))
    return family


def _from_live(model: Any, source: str, choices: Choices, checkpoint: Checkpoint | None = None) -> Family:
    """`model` gets the weights of `checkpoint`, and is otherwise left as it is."""
    model = live.unwrapped(model)
    detector = live.detector_in(model)
    source = source or type(detector).__name__
    if isinstance(detector, FasterRCNN):
        return _from_live_faster_rcnn(model, detector, source, choices, checkpoint)
    return _from_live_detr(model, detector, source, choices, checkpoint)


def _from_live_detr(
    model: nn.Module, detector: nn.Module, source: str, choices: Choices, checkpoint: Checkpoint | None
) -> Family:
    configuration = detector.config.to_dict() if hasattr(getattr(detector, "config", None), "to_dict") else {}
    choices.learn(transformers_settings(configuration, source) if configuration else live.detr_settings(detector))
    choices.learn(checkpoint.saved if checkpoint else {})
    family = _from_checkpoint(Checkpoint(detector.state_dict()), type(detector).__name__, choices, "DETR")
    assert isinstance(family, DetrFamily)
    is_the_checks_reference = configuration and detector is model and not checkpoint
    if not is_the_checks_reference:
        live.require_same_detr(model, family.model, family.took_bgr, choices)
    if checkpoint:  # the live model has other weights, and perhaps other classes
        return _from_checkpoint(checkpoint, source, choices, "DETR")
    family.source = source
    family.take_labels(configuration.get("id2label"))
    if configuration:
        family.original = copy.deepcopy(detector).cpu().float().eval()
    return family


def _from_live_faster_rcnn(
    model: nn.Module, detector: FasterRCNN, source: str, choices: Choices, checkpoint: Checkpoint | None
) -> Family:
    if checkpoint:
        _load_weights(detector, checkpoint, source, choices)
    if LABELS_KEY in choices.saved:  # fine-tuning ran none of the model's own steps
        saved, own_call = choices.saved, None
        rule = ResizeRule("torchvision", saved["min_size"], saved["max_size"], saved.get(STRETCH_KEY))
        colours = Colours(tuple(saved["image_mean"]), tuple(saved["image_std"]))
    else:
        own_call = OwnCall(model, detector, choices)
        rule, colours = own_call.rule, own_call.colours

    ours = copy.deepcopy(detector).cpu().float()  # the caller's keeps its device, precision and mode
    rule = choices.resize(rule, certain=True)
    ours.transform = standard_transform(rule, colours)
    rpn, heads = ours.rpn, ours.roi_heads
    for counts, name in (rpn._pre_nms_top_n, "candidates"), (rpn._post_nms_top_n, "proposals"):
        counts["testing"] = choices.given(name, counts["testing"])
    heads.detections_per_img = choices.given("detections", heads.detections_per_img)
    heads.score_thresh = choices.given("score_threshold", heads.score_thresh)
    heads.nms_thresh = choices.given("nms_iou", heads.nms_thresh)

    family = FasterRCNNFamily(ours, source)
    family.take_colours(choices.colours(colours, stated=True))
    family.own_call = own_call
    return family


def _load_weights(model: FasterRCNN, checkpoint: Checkpoint, source: str, choices: Choices) -> None:
    """The weights decide the number of classes. A fine-tuned checkpoint also brings the limits that it had."""
    state = renamed(identify(checkpoint.state, source, choices)[1], OLD_NAMES)
    heads, saved = model.roi_heads, checkpoint.saved
    if type(heads.box_predictor) is FastRCNNPredictor and _FASTER_RCNN_CLASSES in state:
        layer, classes = heads.box_predictor.cls_score, len(state[_FASTER_RCNN_CLASSES])
        if layer.out_features != classes:
            heads.box_predictor = FastRCNNPredictor(layer.in_features, classes).to(layer.weight)
    load_strictly(model, state, source, "the model")
    if LABELS_KEY in saved:
        choices.learn(saved)
        model.rpn._pre_nms_top_n["testing"] = saved["rpn_pre_nms_top_n_test"]
        model.rpn._post_nms_top_n["testing"] = saved["rpn_post_nms_top_n_test"]
        heads.score_thresh = saved["box_score_thresh"]
        heads.nms_thresh = saved["box_nms_thresh"]
        heads.detections_per_img = saved["box_detections_per_img"]
