"""A panoptic model's result: which segment each pixel belongs to."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.manifest import MASK_STRIDE, Panoptic

MIN_SHARE_WON = 0.8  # of a query's own mask; one that wins no more is a leftover of a better one


@dataclass(frozen=True, eq=False)
class Segments:
    """It has a row for each of its `Detections`. Id 0 is no segment."""

    id: NDArray[np.int32]  # [N]; the detections of one stuff class share theirs
    is_stuff: NDArray[np.bool_]  # [N]
    cells: NDArray[np.uint8]  # the ids at the model's own resolution, with those of rows that were filtered out
    scaled: Size  # the frame's size on the canvas
    frame: Size
    left_out: int  # confident queries for which the mask head had no room

    def take(self, rows: NDArray[np.intp]) -> "Segments":
        return replace(self, id=self.id[rows], is_stuff=self.is_stuff[rows])

    def id_map(self) -> NDArray[np.uint8]:
        """[height, width] of the frame."""
        table = np.zeros(256, np.uint8)
        table[self.id] = self.id
        columns, rows = (
            ((np.arange(pixels) + 0.5) * (scaled / pixels / MASK_STRIDE)).astype(np.intp)
            for pixels, scaled in zip(self.frame, self.scaled, strict=True)
        )
        return table[self.cells].take(columns, 1).take(rows, 0)

    def masks(self) -> NDArray[np.bool_]:
        """[N, height, width]; empty for a detection with no segment."""
        return self.id_map() == np.where(self.id > 0, self.id, -1)[:, None, None]

    @classmethod
    def settle(
        cls,
        winners: NDArray[Any],
        areas: NDArray[Any],
        scores: NDArray[np.float32],
        classes: NDArray[np.int32],
        sizes: tuple[Size, Size],
        panoptic: Panoptic,
    ) -> "Segments":
        """From one frame's outputs, by the rules of transformers' `post_process_panoptic_segmentation`."""
        width, height = (math.ceil(side / MASK_STRIDE) for side in sizes[0])
        winners, confident = winners[:height, :width], int((scores > np.float32(panoptic.threshold)).sum())
        won, is_stuff = np.bincount(winners.ravel(), minlength=len(areas)), np.isin(classes, panoptic.stuff)
        ids, numbers = np.zeros(len(scores), np.int32), dict[tuple[str, int], int]()
        for row in range(min(confident, len(areas))):
            if 0 < MIN_SHARE_WON * areas[row] < won[row]:
                owner = ("class", int(classes[row])) if is_stuff[row] else ("row", row)
                ids[row] = numbers.setdefault(owner, len(numbers) + 1)
        return cls(ids, is_stuff, ids.astype(np.uint8)[winners], *sizes, max(confident - len(areas), 0))


def crowding(panoptic: Panoptic, left_out: int) -> str:
    return (
        f"A frame has {panoptic.queries + left_out} queries over {panoptic.threshold:g}, and the model makes masks "
        f"for the best {panoptic.queries}. The rest have boxes only. Export it with a higher --segments."
    )
