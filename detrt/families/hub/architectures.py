"""What detrt must know of each `model_type`, beyond what transformers says. This module imports nothing slow."""

import math
from typing import Any, NamedTuple


class Architecture(NamedTuple):
    title: str
    processor: str  # the class of its usual image processor
    reads_mask: bool = True  # if not, it takes padding for a part of the picture


_RT_DETR = "RTDetrImageProcessor"

ARCHITECTURES = {
    "rt_detr": Architecture("RT-DETR", _RT_DETR, reads_mask=False),
    "rt_detr_v2": Architecture("RT-DETRv2", _RT_DETR, reads_mask=False),
    "d_fine": Architecture("D-FINE", _RT_DETR, reads_mask=False),
    "deimv2": Architecture("DEIMv2", _RT_DETR, reads_mask=False),
    "rf_detr": Architecture("RF-DETR", "RfDetrImageProcessor"),
    "lw_detr": Architecture("LW-DETR", "DeformableDetrImageProcessor"),
    "conditional_detr": Architecture("Conditional DETR", "ConditionalDetrImageProcessor"),
    "deformable_detr": Architecture("Deformable DETR", "DeformableDetrImageProcessor"),
    "dab-detr": Architecture("DAB-DETR", "ConditionalDetrImageProcessor"),
    "table-transformer": Architecture("Table Transformer", "DetrImageProcessor"),
}


def side_multiple(config: Any) -> int:
    """What the sides of the network's input must be multiples of: its windows of patches, or its coarsest stride."""
    backbone = config.backbone_config
    if config.model_type == "rf_detr":
        return int(backbone.patch_size * backbone.num_windows)
    if config.model_type == "lw_detr":
        return int(backbone.patch_size * math.isqrt(backbone.num_windows))
    if getattr(config, "encoder_type", None) == "lite":  # DEIMv2's smallest, which halve their one level again
        return 32
    return max(getattr(config, "feat_strides", [1]))


def usual_processing(config: Any) -> dict[str, Any]:
    """The settings of the image processor that such a model usually has."""
    if config.model_type == "rf_detr":
        side = config.backbone_config.image_size
        return {"size": {"height": side, "width": side}}
    if config.model_type == "lw_detr":
        return {"size": {"height": 640, "width": 640}}
    return {}
