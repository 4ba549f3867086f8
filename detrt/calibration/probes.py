"""Samples the values of a network's inner tensors as frames run through it.

The graph itself picks a few hundred positions from each tensor, so that no whole feature map leaves it.
Positions in the padding, in unused proposals and in empty slots of the batch are then thrown away.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from detrt.calibration.network import Network
from detrt.calibration.placement import with_layers
from detrt.core.detections import Image
from detrt.core.manifest import Manifest
from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.writer import NodeWriter
from detrt.runtime.cpu.backend import BatchOutputs, open_model, run_frames

Rows = NDArray[np.float16]  # [positions, channels]


def sample_rows(
    network: Network,
    manifest: Manifest,
    batches: Iterable[list[Image]],
    tensors: Iterable[str],
    rows_for: Callable[[int], int],
) -> Iterator[dict[str, Rows]]:
    """For each batch, rows of each tensor: about `rows_for(channels)` of them a frame."""
    meanings = _position_meanings(network)
    probes = []
    for tensor in sorted(tensors):
        shape = network.shapes[tensor]
        meaning = meanings.get(tensor, _PositionMeaning())
        probes.append(_Probe.of(tensor, shape, meaning, manifest.batch, rows_for(shape[1])))
    # A memory pattern would hold the activations' memory twice.
    session = open_model(_with_probes(network, probes, manifest.batch), manifest, enable_mem_pattern=False)
    random = np.random.default_rng(0)
    for frames in batches:
        picked = {probe.input: probe.pick(random) for probe in probes}
        outputs = run_frames(session, manifest, frames, picked)
        yield {probe.tensor: probe.valid_rows(outputs, picked[probe.input]) for probe in probes}


@dataclass(frozen=True)
class _PositionMeaning:
    """What the positions of a tensor stand for, so that those which hold nothing real can be told."""

    grid: tuple[int, int] | None = None  # if they are pixels, the height and width of their feature map
    count: str | None = None  # if they are proposals, the tensor that says how many are real


def _position_meanings(network: Network) -> dict[str, _PositionMeaning]:
    """By tensor. Positions keep the meaning that they had in a node's first input."""
    meanings: dict[str, _PositionMeaning] = {}
    for node in network.graph.node:
        source = node.input[0] if node.input else ""
        meaning = meanings.get(source, _PositionMeaning())
        shape = network.shapes[node.output[0]]
        if node.op_type == "Conv":
            meaning = replace(meaning, grid=(shape[2], shape[3]))
        elif node.op_type == MultiLevelRoIAlign.__name__:
            _, _, _, count = network.producer[source].output  # of the NMS that gave the boxes
            meaning = replace(meaning, count=count)
        meanings[node.output[0]] = meaning
    return meanings


@dataclass(frozen=True)
class _Probe:
    """Samples one tensor. It sees a feature map as [B, C, positions], and any other as [B, positions, C, ...]."""

    tensor: str
    is_feature_map: bool
    channels: int
    positions: int  # in each frame
    picks: int  # how many of them it samples
    meaning: _PositionMeaning

    @classmethod
    def of(cls, tensor: str, shape: list[int], meaning: _PositionMeaning, batch: int, rows: int) -> "_Probe":
        """A probe that gives about `rows` rows a frame."""
        is_feature_map = len(shape) == 4 and not meaning.count
        pixels = math.prod(shape[2:])
        if is_feature_map:
            positions = pixels
            picks = rows
            meaning = replace(meaning, grid=(shape[2], shape[3]))
        else:
            positions = shape[0] // batch
            picks = math.ceil(rows / pixels)  # a proposal gives a row for each of its pooled pixels
            if meaning.grid and math.prod(meaning.grid) != positions:
                meaning = replace(meaning, grid=None)
        return cls(tensor, is_feature_map, shape[1], positions, min(picks, positions), meaning)

    @property
    def input(self) -> str:
        """The graph's input that says which positions to sample."""
        return f"{self.tensor}/positions"

    @property
    def output(self) -> str:
        return f"{self.tensor}/rows"

    def pick(self, random: np.random.Generator) -> NDArray[np.int64]:
        return np.sort(random.choice(self.positions, self.picks, replace=False))

    def write(self, writer: NodeWriter, batch: int) -> None:
        """Writes the nodes that give the picked positions as [B, picks, ..., C]."""
        if self.is_feature_map:
            x = writer.reshape(self.tensor, batch, self.channels, -1)
            x = writer.add("Gather", x, self.input, axis=2)
            x = writer.add("Transpose", x, perm=[0, 2, 1])
        else:
            x = writer.reshape(self.tensor, batch, self.positions, self.channels, -1)
            x = writer.add("Gather", x, self.input, axis=1)
            x = writer.add("Transpose", x, perm=[0, 1, 3, 2])
        writer.add("Cast", x, output=self.output, to=TensorProto.FLOAT16)

    def valid_rows(self, outputs: BatchOutputs, picked: NDArray[np.int64]) -> Rows:
        """The sampled rows that belong to a frame, and not to padding, an unused proposal or an empty slot."""
        covered = outputs.scaled_sizes / outputs.manifest.canvas  # [B, 2], as shares of its width and height
        valid = np.repeat(covered[:, :1] > 0, len(picked), 1)  # [B, picks]
        if self.meaning.grid:
            height, width = self.meaning.grid
            y, x = np.divmod(picked, width)
            valid &= (x < covered[:, :1] * width) & (y < covered[:, 1:] * height)
        if self.meaning.count:
            valid &= picked < outputs.tensors[self.meaning.count][:, None]
        return outputs.tensors[self.output][valid].reshape(-1, self.channels)


def _with_probes(network: Network, probes: list[_Probe], batch: int) -> onnx.ModelProto:
    """The network as a model whose outputs are those of the probes, and the counts that they need."""
    model = with_layers(network, network.layers)
    graph = model.graph
    del graph.output[:]
    writer = NodeWriter(graph, "probe")
    order = {tensor: number for number, tensor in enumerate(network.producer)}
    # ONNX Runtime works towards the last output first. In any other order, every feature map stays in memory.
    for probe in sorted(probes, key=lambda probe: order[probe.tensor], reverse=True):
        graph.input.append(helper.make_tensor_value_info(probe.input, TensorProto.INT64, [probe.picks]))
        graph.output.append(helper.make_tensor_value_info(probe.output, TensorProto.FLOAT16, None))
        probe.write(writer, batch)
    graph.node.extend(writer.nodes)
    for count in {probe.meaning.count for probe in probes if probe.meaning.count}:
        graph.output.append(helper.make_tensor_value_info(count, TensorProto.INT32, None))
    return model
