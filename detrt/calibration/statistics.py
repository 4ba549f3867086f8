"""One pass over the frames, which gathers all that calibration needs in memory of a fixed size."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detrt.calibration.network import Floats, Network
from detrt.calibration.placement import scaled_tensors
from detrt.calibration.probes import Rows, sample_rows
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest

VALUES_PER_FRAME = 1 << 17  # of each tensor
MIN_ROWS_PER_FRAME = 128
VALUES_PER_UPDATE = 1 << 20
MAX_COVARIANCE_CHANNELS = 4096
_DROPPED_BITS = 7  # a value's bin is the top of its FP16 bits: the sign, and eight steps per octave
_BINS = 1 << (16 - _DROPPED_BITS)


class ValueDistribution(NamedTuple):
    """The histograms of a tensor's channels, with an entry for each bin that is in use."""

    channels: NDArray[np.intp]
    values: Floats  # one that lies in the bin
    counts: NDArray[np.uint32]


class Observed:
    """The statistics of one tensor: a histogram and a mean for each channel, and if asked for, their covariance."""

    def __init__(self, channels: int, covariance: bool) -> None:
        self.count = 0  # of rows
        self._waiting: list[Rows] = []
        self._histogram = np.zeros((channels, _BINS), np.uint32)
        self._sum = np.zeros(channels)
        self._products = np.zeros((channels, channels), np.float32) if covariance else None

    def add(self, rows: Rows) -> None:
        """Rows are counted in bulk, so call `update` after the last."""
        self._waiting.append(rows)
        if sum(waiting.size for waiting in self._waiting) >= VALUES_PER_UPDATE:
            self.update()

    def update(self) -> None:
        """Counts the rows that are waiting."""
        if not self._waiting:
            return
        rows = np.concatenate(self._waiting)
        self._waiting = []

        first_bin_of_channel = np.arange(rows.shape[1]) * _BINS
        bins = (rows.view(np.uint16) >> _DROPPED_BITS) + first_bin_of_channel
        counts = np.bincount(bins.ravel(), minlength=self._histogram.size).reshape(-1, _BINS)
        np.add(self._histogram, counts, out=self._histogram, casting="unsafe")

        values = rows.astype(np.float32)
        sums = values.sum(0)
        if not np.isfinite(sums).all():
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
        covariance = self._products / np.float32(max(self.count, 1)) - np.outer(self.mean, self.mean)
        return covariance.astype(np.float32, copy=False)

    def distribution(self) -> ValueDistribution:
        """The values that were seen, other than zero."""
        channels, bins = self._histogram.nonzero()
        is_not_zero = bins % (_BINS // 2) > 0  # the first bin of each sign holds zero
        channels = channels[is_not_zero]
        bins = bins[is_not_zero]
        # Each channel takes its values from another place within the bins, so that together they leave no gaps.
        place_in_bin = (channels * 79 + 64) % (1 << _DROPPED_BITS)
        bits = (bins << _DROPPED_BITS) + place_in_bin
        values = bits.astype(np.uint16).view(np.float16).astype(np.float32)
        return ValueDistribution(channels, values, self._histogram[channels, bins])


def observe(network: Network, manifest: Manifest, batches: Iterable[list[Image]]) -> dict[str, Observed]:
    """Runs the frames, and returns the statistics of each tensor that INT8 may need."""
    layer_inputs = {layer.input for layer in network.block_layers}
    observed = {}
    for tensor in sorted(scaled_tensors(network) | layer_inputs):
        channels = network.shapes[tensor][1]
        observed[tensor] = Observed(channels, covariance=tensor in layer_inputs and channels <= MAX_COVARIANCE_CHANNELS)
    for sampled in sample_rows(network, manifest, batches, observed, _rows_per_frame):
        for tensor, rows in sampled.items():
            observed[tensor].add(rows)
    for statistics in observed.values():
        statistics.update()
    return observed


def _rows_per_frame(channels: int) -> int:
    return max(VALUES_PER_FRAME // channels, MIN_ROWS_PER_FRAME)
