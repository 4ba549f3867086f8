"""Where a model's multiply-adds go, and how many of them are INT8."""

from detrt.calibration.network import multiply_adds
from detrt.inspection.inner_views import InnerViews
from detrt.inspection.results import StageWork


def stages_of(views: InnerViews) -> list[StageWork]:
    """For one frame. A layer belongs to the first stage that needs it."""
    model = views.model
    needs = views.stages()
    work = {name: StageWork(stage=name, multiply_adds=0, int8=0) for name in needs}
    for node in model.model.graph.node:
        count = multiply_adds(node, model.shapes) // model.manifest.batch
        if not count:
            continue
        stage = next(name for name, tensors in needs.items() if node.output[0] in tensors)
        work[stage]["multiply_adds"] += count
        weights = model.producer.get(node.input[1])
        if weights and weights.op_type == "DequantizeLinear":
            work[stage]["int8"] += count
    return [stage for stage in work.values() if stage["multiply_adds"]]
