"""Where a DETR looks: the attention of its last encoder layer and its last decoder layer, as the mean of the heads."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.manifest import OUTPUTS
from detrt.core.operators import BatchedNMS
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.inner_views import InnerViews
from detrt.inspection.views import PANEL, WHOLE, Findings, Question, View, sheet

MAX_PANELS = 100
MIN_PANELS = 4  # near misses make up the number


class DetrViews(InnerViews):
    def stages(self) -> dict[str, set[str]]:
        model = self.model
        return {
            "backbone": model.before(model.nodes("Conv", "scores")[-1].output[0]),
            "encoder": model.before(_encoder_result(model)),
            "decoder": model.before(model.nodes("LayerNormalization", "scores")[-1].output[0]),
            "heads": model.before(*OUTPUTS),
            "mask head": model.before(*model.manifest.outputs),
        }

    def follow(self, question: Question) -> Findings:
        run = _DetrRun(self.model, question)
        pictures = {
            "encoder-attention": run.encoder_picture(),
            "decoder-attention": run.decoder_picture(),
            "detections": View(question, run.scaled, WHOLE).confident(run.found),
        }
        return Findings(pictures, run.trail(question.box) if question.box else {})


def _last_cross_attention(model: Anatomy) -> str:
    """The tensor of its weights [B, heads, queries, cells]."""
    softmaxes = [node.output[0] for node in model.nodes("Softmax", "scores")]
    return [name for name in softmaxes if len(model.shapes[name]) == 4][-1]


def _encoder_result(model: Anatomy) -> str:
    """The tensor from which cross-attention takes its values."""
    (product,) = model.readers([_last_cross_attention(model)])
    return model.nearest("LayerNormalization", product.input[1]).output[0]


class _DetrRun:
    """One frame's inner tensors."""

    def __init__(self, model: Anatomy, question: Question) -> None:
        decoder = _last_cross_attention(model)
        encoder = model.nodes("Softmax", _encoder_result(model))[-1].output[0]
        scores, order = model.nodes("TopK", "scores")[0].output
        nms_nodes = [node for node in model.model.graph.node if node.op_type == BatchedNMS.__name__]
        nms_inputs = [name for node in nms_nodes for name in node.input]
        values, self.found, self.scaled = model.run(question.frame, [encoder, decoder, scores, order, *nms_inputs])

        self._question = question
        self._frame = size_of(question.frame)
        self._encoder_weights = values[encoder]  # [heads, cells, cells]
        self._decoder_weights = values[decoder]  # [heads, queries, cells]
        self._ranked_scores = values[scores]
        self._ranked_queries = values[order]
        self._nms_inputs = [values[name] for name in nms_inputs]
        canvas = model.manifest.canvas
        self._stride = math.isqrt(math.prod(canvas) // self._decoder_weights.shape[2])
        self._columns = canvas[0] // self._stride

    def _heat(self, view: View, weights: NDArray[Any]) -> Image:
        """From weights [heads, cells]."""
        cells = weights.mean(0).reshape(-1, self._columns)
        return view.heat(cells / cells.max(), self._stride)

    def _cell_at(self, point: tuple[float, ...]) -> int:
        on_canvas = (np.multiply(point, self.scaled) / self._frame).astype(int)
        column, row = np.minimum(on_canvas, np.subtract(self.scaled, 1)) // self._stride
        return int(row * self._columns + column)

    def encoder_picture(self) -> Image:
        """From the user's point, or else from the middle of the user's box or of the best detection."""
        x1, y1, x2, y2 = self._question.box or self.found.xyxy[0].tolist()
        point = self._question.point or ((x1 + x2) / 2, (y1 + y2) / 2)
        view = View(self._question, self.scaled, WHOLE)
        image = self._heat(view, self._encoder_weights[:, self._cell_at(point)])
        return view.titled(view.cross(image, point), f"what the encoder attends to from {point[0]:.0f}, {point[1]:.0f}")

    def decoder_picture(self) -> Image:
        """A panel for each confident detection, after one for the user's box."""
        question = self._question
        found = self.found
        confident = int(np.count_nonzero(found.confidence >= question.conf))
        rows = list(range(min(max(confident, MIN_PANELS), len(found), MAX_PANELS)))
        if question.box:
            best_row, _ = question.best_match(found)
            rows = list(dict.fromkeys([best_row, *rows]))

        view = View(question, self.scaled, PANEL)
        panels = []
        for row in rows:
            rank = np.abs(self._ranked_scores - found.confidence[row]).argmin()  # NMS may have moved it up
            query = self._ranked_queries[rank]
            heat = self._heat(view, self._decoder_weights[:, query])
            image = view.detections(replace(found[row], segments=None), heat)
            panels.append(view.titled(image, f"query {query}" if row < confident else f"query {query}, under --conf"))
        return sheet(panels)

    def trail(self, box: tuple[float, ...]) -> dict[str, str]:
        question = self._question
        width, height = np.subtract(box[2:], box[:2]) * self.scaled / self._frame / self._stride
        size = f"it spans {width:.1f} by {height:.1f} cells of the encoder's grid"
        if not self._nms_inputs:
            return {"size": size, "queries": question.outcome(self.found)}
        boxes, scores = self._nms_inputs  # both by class
        xyxy = rescale(boxes[0], self.scaled, self._frame)
        queries = Detections(xyxy, scores.max(0), scores.argmax(0).astype(np.int32), self.found.class_names)
        return {
            "size": size,
            "queries": question.outcome(queries),
            "detections, after NMS": question.outcome(self.found),
        }
