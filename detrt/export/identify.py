"""Tells the two families, and their relatives, apart by the names of their tensors."""

import re
from collections.abc import Mapping
from typing import Literal

from torch import Tensor

from detrt.core.errors import DetrtError
from detrt.export.checkpoints import State, renamed, without_prefix
from detrt.export.settings import Choices

_RELATIVES = {
    r"proposal_generator\.": "a Detectron2 model",
    r"rpn_head\.rpn_|bbox_head\.(transformer|fc_cls)": "an MMDetection model",
    r"roi_heads\.mask_": "Mask R-CNN",
    r"roi_heads\.keypoint_": "Keypoint R-CNN",
    r"head\.classification_head\.": "RetinaNet, FCOS or SSD",
    r"enc_score_head\.": "RT-DETR or D-FINE",
    r"sampling_offsets\.": "Deformable DETR, or a descendant such as DINO",
    r"ref_point_head\.|qcontent_proj\.": "Conditional DETR or DAB-DETR",
    r"detection_tokens": "YOLOS",
    r"encoder\.(layer)?norm\.": "a pre-norm DETR, such as Table Transformer",
    r"row_embed(dings)?\.": "DETR with learned position embeddings",
}
_LANDMARKS: dict[Literal["faster_rcnn", "detr"], str] = {
    "faster_rcnn": r"(roi_heads|rpn)\.",
    "detr": r"(class_labels_classifier|bbox_predictor|class_embed|bbox_embed)\.",
}


def refuse(source: str, what: str) -> DetrtError:
    return DetrtError(f"{source} is {what}, which detrt does not support. It exports Faster R-CNN and plain DETR.")


def identify(
    state: Mapping[str, Tensor], source: str, choices: Choices | None = None
) -> tuple[Literal["faster_rcnn", "detr"], State]:
    """The family, and the model's tensors without any wrapper's prefix."""
    names = "\n".join(map(str, state))
    for pattern, what in _RELATIVES.items():
        if re.search(pattern, names):
            raise refuse(source, what)
    if re.search(r"\bdetr\.", names):  # a panoptic DETR keeps its mask head beside its detector
        state = renamed(state, {r"\b(bbox_attention|mask_head)\.": r"detr.\1."})
    for family, landmarks in _LANDMARKS.items():
        if re.search(rf"\b{landmarks}", names):
            return family, without_prefix(state, landmarks, source, choices)
    raise DetrtError(f"{source} is neither a Faster R-CNN nor a DETR. Its tensors begin: {', '.join(list(state)[:3])}.")
