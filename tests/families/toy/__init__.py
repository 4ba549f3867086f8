"""A whole family at its smallest: one convolution scores each cell of a grid, and the cell is the box."""

from dataclasses import dataclass
from typing import Annotated

from detrt.core.options import Option, Options, between
from detrt.families.family import Family, Lazy


@dataclass(frozen=True, kw_only=True)
class ToyOptions(Options):
    best_cells: Annotated[int | None, Option("N", "Toy: the cells to report.", between(1, 16))] = None


FAMILY = Family(
    name="toy",
    title="Toy",
    landmarks=r"cell_scores\.",
    options=ToyOptions,
    levers=("best_cells",),
    loader=Lazy(f"{__name__}.model", "ToyLoader"),
    learner=Lazy(f"{__name__}.model", "ToyLearner"),
)
