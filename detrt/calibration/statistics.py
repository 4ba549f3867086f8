"""One pass over the frames, which gathers all that calibration needs in memory of a fixed size.

The graph itself picks a few hundred positions from each tensor, so that no whole feature map leaves it.
Positions in the padding, in unused proposals and in empty slots of the batch are then thrown away.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from detrt.calibration.network import Floats, Network
from detrt.calibration.placement import scaled_tensors, with_layers
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.operators import MultiLevelRoIAlign
from detrt.runtime.cpu.backend import paint_canvas
from detrt.runtime.cpu.rewrites import speed_up
from detrt.runtime.cpu.session import open_session

VALUES_PER_FRAME, MIN_POSITIONS = 1 << 17, 128  # of each tensor
VALUES_PER_UPDATE = 1 << 20
MAX_COVARIANCE_CHANNELS = 4096
_DROPPED_BITS = 7  # a value's bin is the top of its FP16 bits: the sign, and eight steps per octave
_BINS = 1 << (16 - _DROPPED_BITS)


class Observed:
    """What one tensor's channels held."""

    def __init__(self, channels: int, covariance: bool) -> None:
        self.count = 0
        self._waiting: list[NDArray[np.float16]] = []
        self._histogram = np.zeros((channels, _BINS), np.uint32)
        self._sum = np.zeros(channels)
        self._products = np.zeros((channels, channels), np.float32) if covariance else None

    def add(self, rows: NDArray[np.float16]) -> None:
        self._waiting.append(rows)
        if sum(rows.size for rows in self._waiting) >= VALUES_PER_UPDATE:
            self.update()

    def update(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting), []
        bins = (rows.view(np.uint16) >> _DROPPED_BITS) + np.arange(rows.shape[1]) * _BINS
        counts = np.bincount(bins.ravel(), minlength=self._histogram.size).reshape(-1, _BINS)
        np.add(self._histogram, counts, out=self._histogram, casting="unsafe")
        values = rows.astype(np.float32)
        if not np.isfinite(sums := values.sum(0)).all():
            raise DetrtError("The model's activations pass FP16's range, so it cannot be calibrated. Use it in FP32.")
        self.count += len(rows)
        self._sum += sums
        if self._products is not None:
            self._products += values.T @ values

    @property
    def mean(self) -> Floats:
        return (self._sum / max(self.count, 1)).astype(np.float32)

    @property
    def covariance(self) -> Floats | None:
        if self._products is None:
            return None
        return self._products / np.float32(max(self.count, 1)) - np.outer(self.mean, self.mean)

    def distribution(self) -> tuple[NDArray[np.intp], Floats, NDArray[np.uint32]]:
        """The channel, a value and the count of each bin that is in use, leaving out zero."""
        channels, bins = self._histogram.nonzero()
        channels, bins = (index[bins % (_BINS // 2) > 0] for index in (channels, bins))
        # Each channel stands for its bins by another of their values, so that together they leave no gaps.
        bits = (bins << _DROPPED_BITS) + (channels * 79 + 64) % (1 << _DROPPED_BITS)
        return channels, bits.astype(np.uint16).view(np.float16).astype(np.float32), self._histogram[channels, bins]


@dataclass(frozen=True)
class _Probe:
    """A tensor seen as [B, C, places] if it is `planar`, else as [B, places, ...]."""

    tensor: str
    channels: int
    places: int
    picks: int
    planar: bool
    grid: tuple[int, int] | None  # the height and width that the places tile
    count: str | None  # the tensor that says how many of the places are real proposals

    def valid(self, picked: NDArray[np.int64], covered: Floats, count: NDArray[np.int32] | None) -> NDArray[np.bool_]:
        """[B, picks]. `covered` is the share of the canvas's width and height that each frame fills."""
        valid = np.repeat(covered[:, :1] > 0, len(picked), 1)
        if self.grid:
            (height, width), (y, x) = self.grid, np.divmod(picked, self.grid[1])
            valid &= (x < covered[:, :1] * width) & (y < covered[:, 1:] * height)
        return valid if count is None else valid & (picked < count[:, None])


def _probes(network: Network, tensors: Iterable[str], batch: int, rows_for: Callable[[int], int]) -> Iterator[_Probe]:
    grids: dict[str, tuple[int, int] | None] = {}
    counts: dict[str, str | None] = {}
    for node in network.nodes:  # rows keep the meaning that they had in a node's first input
        source, shape = node.input[0] if node.input else "", network.shapes[node.output[0]]
        grids[node.output[0]] = (shape[2], shape[3]) if node.op_type == "Conv" else grids.get(source)
        pools = node.op_type == MultiLevelRoIAlign.__name__
        counts[node.output[0]] = network.producer[source].output[3] if pools else counts.get(source)
    for tensor in tensors:
        shape, count = network.shapes[tensor], counts.get(tensor)
        planar = len(shape) == 4 and not count
        places = math.prod(shape[2:]) if planar else shape[0] // batch
        grid = (shape[2], shape[3]) if planar else grids.get(tensor)
        rows = rows_for(shape[1])
        picks = min(places, rows if planar else -(-rows // math.prod(shape[2:])))
        yield _Probe(
            tensor, shape[1], places, picks, planar, grid if grid and math.prod(grid) == places else None, count
        )


def _instrument(network: Network, probes: list[_Probe], batch: int) -> onnx.ModelProto:
    model = with_layers(network, network.layers)
    graph = model.graph
    del graph.output[:]
    order = {name: position for position, name in enumerate(network.producer)}
    # ONNX Runtime works towards the last output first. In any other order, every feature map stays in memory.
    for probe in sorted(probes, key=lambda probe: -order[probe.tensor]):
        name = probe.tensor
        view = [batch, probe.channels, -1] if probe.planar else [batch, probe.places, probe.channels, -1]
        graph.initializer.append(numpy_helper.from_array(np.array(view), f"{name}/view"))
        graph.input.append(helper.make_tensor_value_info(f"{name}/places", TensorProto.INT64, [probe.picks]))
        graph.output.append(helper.make_tensor_value_info(f"{name}/rows", TensorProto.FLOAT16, None))
        steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
            ("Reshape", [name, f"{name}/view"], "viewed", {}),
            ("Gather", [f"{name}/viewed", f"{name}/places"], "picked", {"axis": 2 if probe.planar else 1}),
            ("Transpose", [f"{name}/picked"], "turned", {"perm": [0, 2, 1] if probe.planar else [0, 1, 3, 2]}),
            ("Cast", [f"{name}/turned"], "rows", {"to": TensorProto.FLOAT16}),
        ]
        graph.node.extend(helper.make_node(op, inputs, [f"{name}/{out}"], **more) for op, inputs, out, more in steps)
    for count in {probe.count for probe in probes if probe.count}:
        graph.output.append(helper.make_tensor_value_info(count, TensorProto.INT32, None))
    return model


def sample_rows(
    network: Network,
    manifest: Manifest,
    batches: Iterable[list[Image]],
    tensors: Iterable[str],
    rows_for: Callable[[int], int],
) -> Iterator[dict[str, NDArray[np.float16]]]:
    """For each batch, [positions, channels] of each tensor: about `rows_for(channels)` positions a frame."""
    probes = list(_probes(network, sorted(tensors), manifest.batch, rows_for))
    session = open_session(
        speed_up(_instrument(network, probes, manifest.batch)),
        enable_mem_pattern=False,  # it would hold the activations' memory twice
    )
    names = [output.name for output in session.get_outputs()]
    random = np.random.default_rng(0)
    for frames in batches:
        feed = paint_canvas(manifest, frames)
        covered = feed["size"] / manifest.canvas
        picked = {probe.tensor: np.sort(random.choice(probe.places, probe.picks, replace=False)) for probe in probes}
        feed |= {f"{tensor}/places": places for tensor, places in picked.items()}
        results, rows = dict(zip(names, session.run(names, feed), strict=True)), {}
        for probe in probes:
            valid = probe.valid(picked[probe.tensor], covered, results[probe.count] if probe.count else None)
            rows[probe.tensor] = results[f"{probe.tensor}/rows"][valid].reshape(-1, probe.channels)
        yield rows


def observe(network: Network, manifest: Manifest, batches: Iterable[list[Image]]) -> dict[str, Observed]:
    inputs = {layer.input for block in network.blocks for layer in block.layers}
    widths = {tensor: network.shapes[tensor][1] for tensor in sorted(scaled_tensors(network) | inputs)}
    observed = {
        tensor: Observed(width, tensor in inputs and width <= MAX_COVARIANCE_CHANNELS)
        for tensor, width in widths.items()
    }
    for sampled in sample_rows(
        network, manifest, batches, observed, lambda width: max(VALUES_PER_FRAME // width, MIN_POSITIONS)
    ):
        for tensor, rows in sampled.items():
            observed[tensor].add(rows)
    for each in observed.values():
        each.update()
    return observed
