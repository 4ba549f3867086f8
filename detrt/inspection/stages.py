"""Where a model's multiply-adds go, and how many of them are INT8."""

from typing import Any

from detrt.calibration.network import multiply_adds
from detrt.core.manifest import OUTPUTS
from detrt.core.operators import MultiLevelRoIAlign
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.attention import last_cross_attention


def _faster_rcnn(model: Anatomy) -> dict[str, set[str]]:
    proposals, *levels = model.nodes(MultiLevelRoIAlign.__name__, "scores")[0].input
    stages = {"backbone": model.before(*levels)}
    if len(levels) > 1:  # each level is a convolution of a sum of lateral ones
        laterals = [model.nearest("Conv", model.nearest("Conv", level).input[0]) for level in levels]
        stages = {"backbone": model.before(*(node.input[0] for node in laterals)), "pyramid": stages["backbone"]}
    return stages | {"proposals": model.before(proposals), "box head": model.before(*OUTPUTS)}


def _detr(model: Anatomy) -> dict[str, set[str]]:
    return {
        "backbone": model.before(model.nodes("Conv", "scores")[-1].output[0]),
        "encoder": model.before(last_cross_attention(model)[1]),
        "decoder": model.before(model.nodes("LayerNormalization", "scores")[-1].output[0]),
        "heads": model.before(*OUTPUTS),
        "mask head": model.before(*model.manifest.outputs),
    }


def stages_of(model: Anatomy) -> list[dict[str, Any]]:
    """For one frame. A layer belongs to the first stage that needs it."""
    needs = _detr(model) if model.manifest.family == "detr" else _faster_rcnn(model)
    stages: dict[str, Any] = {name: {"stage": name, "multiply_adds": 0, "int8": 0} for name in needs}
    for node in model.model.graph.node:
        if count := multiply_adds(node, model.shapes) // model.manifest.batch:
            stage = stages[next(name for name, tensors in needs.items() if node.output[0] in tensors)]
            weights = model.producer.get(node.input[1])
            stage["multiply_adds"] += count
            stage["int8"] += count if weights and weights.op_type == "DequantizeLinear" else 0
    return [stage for stage in stages.values() if stage["multiply_adds"]]
