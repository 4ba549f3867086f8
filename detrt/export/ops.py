"""The two detection operators as the fixed-shape models call them."""

from dataclasses import asdict
from typing import Protocol

import torch
from torch import Tensor

from detrt.core.operators import DOMAIN, BatchedNMS, MultiLevelRoIAlign

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]  # boxes, scores, classes, count


class Operators(Protocol):
    def nms(self, op: BatchedNMS, boxes: Tensor, scores: Tensor) -> Outputs: ...

    def roi_align(self, op: MultiLevelRoIAlign, boxes: Tensor, features: list[Tensor]) -> Tensor: ...


class OpaqueOperators:
    """Emits one opaque ONNX node per call, since the exporter would inline a function."""

    def nms(self, op: BatchedNMS, boxes: Tensor, scores: Tensor) -> Outputs:
        slots = (scores.shape[0], op.max_output)
        return torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::BatchedNMS",
            (boxes, scores),
            asdict(op),
            dtypes=(torch.float32, torch.float32, torch.int32, torch.int32),
            shapes=((*slots, 4), slots, slots, slots[:1]),
            version=1,
        )

    def roi_align(self, op: MultiLevelRoIAlign, boxes: Tensor, features: list[Tensor]) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::MultiLevelRoIAlign",
            (boxes, *features),
            asdict(op),
            dtype=features[0].dtype,
            shape=(*boxes.shape[:2], op.output_height, op.output_width, features[0].shape[1]),
            version=1,
        )
