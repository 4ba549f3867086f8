"""Shares out a saving of multiply-adds among layers, so that it does the least damage."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from detrt.calibration.network import Layer, Network

STEP = 16  # widths stay multiples of this, which vector units and tensor cores want
MIN_SHARE = 0.005  # of the multiply-adds: a smaller layer is not worth the risk
_PROBE_ERROR = 0.03
_BISECTIONS = 40


@dataclass(frozen=True, eq=False)
class Curve:
    """The widths that a layer can be given, ascending, with the cost and error of each. The last leaves it as it is."""

    layer: Layer
    widths: NDArray[np.intp]
    macs: NDArray[np.float64]
    errors: NDArray[np.float64]  # the share of its energy that is lost, as its consumers weigh it

    @property
    def probe(self) -> int:
        """The index of the largest width whose harm to the detections is enough to be measured."""
        return int(np.flatnonzero(self.errors >= _PROBE_ERROR).max(initial=0))


C = TypeVar("C", bound=Curve)


def places(network: Network, layers: Iterable[Layer]) -> list[str]:
    """A name for each layer that it keeps at any input size, whatever the widths around it: depth/stride/number."""
    depths = _depths(network)
    canvas_height = network.shapes["image"][1]
    seen = Counter[str]()
    names = []
    for layer in layers:
        stride = round(canvas_height / network.shapes[layer.output][2]) if layer.is_conv else 0
        place = f"{depths[layer.output]}/{stride}"
        seen[place] += 1
        names.append(f"{place}/{seen[place]}")
    return names


def _depths(network: Network) -> dict[str, int]:
    """For each tensor, the number of layers on the longest path to it."""
    depths: dict[str, int] = {}
    for node in network.graph.node:
        depth = max((depths.get(name, 0) for name in node.input), default=0)
        if node.output[0] in network.layers:
            depth += 1
        depths.update(dict.fromkeys(node.output, depth))
    return depths


def allot(curves: Sequence[C], sensitivities: Sequence[float], enough: Callable[[dict[C, int]], bool]) -> dict[C, int]:
    """The new widths of the layers to cut, so that the saving is `enough`.

    Each layer minimises its damage plus a price on its multiply-adds. A bisection finds the lowest price that does.
    """

    def widths_at(price: float) -> dict[C, int]:
        widths = {}
        for curve, sensitivity in zip(curves, sensitivities, strict=True):
            best = np.argmin(sensitivity * curve.errors + price * curve.macs)
            is_cut = best < len(curve.widths) - 1
            if is_cut:
                widths[curve] = int(curve.widths[best])
        return widths

    low, high = -30.0, 0.0  # bounds on the price's logarithm
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if enough(widths_at(10**middle)):
            high = middle
        else:
            low = middle
    return widths_at(10**high)
