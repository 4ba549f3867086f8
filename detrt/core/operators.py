"""The contract of the two detection operators.

A class's name is its ONNX op type; its fields are the node's attributes and the plugin's fields.
Exported files hold these names, so they are part of the file format.
"""

from dataclasses import dataclass

DOMAIN = "detrt"
OPSET = 19
IR_VERSION = 9
MAX_TOP_K = 3840  # TensorRT's limit
MAX_LEVELS = 6
MAX_BATCH = 32
MASKED = -1e4  # stands for minus infinity, and stays finite in FP16


@dataclass(frozen=True)
class BatchedNMS:
    """Greedy NMS within each group (a pyramid level or a class), then the best K of all groups.

    In:  boxes [B, G, N, 4] xyxy, scores [B, G, N]; both float32.
    Out: boxes [B, K, 4], scores [B, K], groups int32 [B, K], count int32 [B]; best first, then zeros.
    Only scores above `score_threshold` take part. Ties go to the lower group, then the lower index.
    """

    iou_threshold: float
    score_threshold: float
    max_output: int  # K


@dataclass(frozen=True)
class MultiLevelRoIAlign:
    """torchvision's RoIAlign (aligned=False), with each box read from the level that suits its area.

    In:  boxes float32 [B, R, 4] xyxy in canvas pixels, then one feature map [B, C, H, W] per level.
    Out: [B, R, P, Q, C], in the features' type.
    """

    output_height: int  # P
    output_width: int  # Q
    sampling_ratio: int  # samples along each side of a bin; 0 takes one per feature pixel
    max_pooling: int  # 1 for torchvision's roi_pool instead: the maximum over whole pixels, on one level
    scales: tuple[float, ...]  # per level: feature pixels per canvas pixel
    min_areas: tuple[float, ...]  # per level: a box goes to the last level whose value it reaches
