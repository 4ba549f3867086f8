"""The options of `tune`, and those of `export` that are fitted to frames."""

from dataclasses import dataclass
from typing import Annotated

from detrt.calibration.options import TargetAtHand, TargetOptions, VerdictOptions
from detrt.core.errors import DetrtError
from detrt.core.options import Allowed, Option, Options, Paths, as_flags, positive
from detrt.datasets.options import SamplingOptions
from detrt.tuning.levers import FITTED, Levers

_SAVED_SHARE = positive(0.9)
_CHANNELS = Allowed(lambda value: value >= 8 and value % 8 == 0, "Give a multiple of 8.")


@dataclass(frozen=True, kw_only=True)
class ShrinkOptions(SamplingOptions, TargetOptions, VerdictOptions):
    pyramid_channels: Annotated[
        int | None, Option("N", "Narrow a feature pyramid to so many channels. Needs --calib.", _CHANNELS)
    ] = None
    prune: Annotated[
        float | None, Option("X", "Remove channels worth this share of the work. Needs --calib.", _SAVED_SHARE)
    ] = None
    low_rank: Annotated[
        float | None, Option("X", "Split 3x3 layers, to save this share. Needs --calib.", _SAVED_SHARE)
    ] = None
    int8_share: Annotated[
        float | None, Option("X", "The least share of the work in INT8. Needs --calib.", positive(1))
    ] = None
    calib: Annotated[Paths | None, Option("SOURCE", "Typical frames to fit the model to.", repeated=True)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levers and not self.calib:
            raise DetrtError(f"{as_flags(self.levers)} needs frames like those the model will see. Add --calib SOURCE.")
        if self.given(ShrinkOptions) and not self.levers:
            raise DetrtError(
                "--calib, --frames, --duration, --for and --max-drop serve --pyramid-channels, --prune, --low-rank "
                "and --int8-share. Add one of those, or leave them out."
            )

    @property
    def levers(self) -> Levers:
        return {name: getattr(self, name) for name in FITTED if getattr(self, name) is not None}


@dataclass(frozen=True, kw_only=True)
class Goal(Options):
    """What `tune` looks for."""

    max_drop: Annotated[
        float | None,
        Option("AP", f"Find the fastest that loses at most this. Default: {VerdictOptions.max_drop:g}.", positive()),
    ] = None
    max_latency: Annotated[
        float | None, Option("MS", "Instead, find the most accurate within this time.", positive())
    ] = None
    time_limit: Annotated[float, Option("MINUTES", "How long to take.", positive())] = 30
    target: TargetAtHand = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_drop and self.max_latency:
            raise DetrtError("Give --max-drop or --max-latency, not both: tune holds one and finds the best other.")

    @property
    def budget(self) -> float:
        """The AP that may be lost. Under `max_latency` it is only a scale."""
        return self.max_drop or VerdictOptions.max_drop
