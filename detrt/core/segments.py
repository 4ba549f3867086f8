"""A panoptic model's result: which segment each pixel belongs to."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.manifest import MASK_STRIDE, Panoptic

MIN_SHARE_WON = 0.8  # of a query's own mask; one that wins no more is a leftover of a better one


def _cell_indices(pixels: int, scaled: int) -> NDArray[np.intp]:
    """For each pixel along one side of the frame, the mask cell that holds its centre."""
    centres = np.arange(pixels) + 0.5
    return (centres * (scaled / pixels / MASK_STRIDE)).astype(np.intp)


@dataclass(frozen=True, eq=False)
class Segments:
    """The segments of one frame, with a row for each of its `Detections`. Id 0 is no segment."""

    id: NDArray[np.int32]  # [N]; the detections of one stuff class share theirs
    is_stuff: NDArray[np.bool_]  # [N]
    cells: NDArray[np.uint8]  # the ids at the model's own resolution, with those of rows that were filtered out
    scaled: Size  # the frame's size on the canvas
    frame: Size
    left_out: int  # confident queries for which the mask head had no room

    def take(self, rows: NDArray[np.intp]) -> "Segments":
        """Those of a subset of the detections."""
        return replace(self, id=self.id[rows], is_stuff=self.is_stuff[rows])

    def id_map(self) -> NDArray[np.uint8]:
        """Each pixel's segment id: [height, width] of the frame."""
        kept_ids = np.zeros(256, np.uint8)  # 0 for the segments of rows that were filtered out
        kept_ids[self.id] = self.id
        columns = _cell_indices(self.frame[0], self.scaled[0])
        rows = _cell_indices(self.frame[1], self.scaled[1])
        return kept_ids[self.cells].take(columns, 1).take(rows, 0)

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
        """From one frame's outputs, by the rules of transformers' `post_process_panoptic_segmentation`.

        `winners` has each cell's best query, and `areas` the size of each query's own mask. `sizes` is the frame's
        scaled size, then its own.
        """
        scaled, frame = sizes
        width, height = (math.ceil(side / MASK_STRIDE) for side in scaled)
        winners = winners[:height, :width]
        cells_won = np.bincount(winners.ravel(), minlength=len(areas))
        is_stuff = np.isin(classes, panoptic.stuff)
        confident = int(np.count_nonzero(scores > np.float32(panoptic.threshold)))
        with_masks = min(confident, len(areas))

        ids = np.zeros(len(scores), np.int32)
        id_by_owner: dict[tuple[str, int], int] = {}
        for row in range(with_masks):
            if 0 < MIN_SHARE_WON * areas[row] < cells_won[row]:
                owner = ("class", int(classes[row])) if is_stuff[row] else ("row", row)
                ids[row] = id_by_owner.setdefault(owner, len(id_by_owner) + 1)
        cells = ids.astype(np.uint8)[winners]
        return cls(ids, is_stuff, cells, scaled, frame, left_out=confident - with_masks)


def crowding(panoptic: Panoptic, left_out: int) -> str:
    """The warning for a frame with more confident queries than the model makes masks for."""
    return (
        f"A frame has {panoptic.queries + left_out} queries over {panoptic.threshold:g}, and the model makes masks "
        f"for the best {panoptic.queries}. The rest have boxes only. Export it with a higher --segments."
    )
