"""The keys of what `tune` returns, and `detrt tune --json` writes."""

from typing import Literal, TypedDict

from detrt.core.matching import Basis
from detrt.evaluation.results import ApChange


class HeldOutResult(TypedDict):
    """The chosen variant against the original, on the frames that were held out."""

    by: Basis
    frames: int
    change: ApChange
    verdict: Literal["passed", "failed", "inconclusive"] | None  # None under `max_latency`
    text: str


class SpeedResult(TypedDict):
    original_ms: float | None  # None if the device was not at hand
    ms: float | None
    speed_up: float  # in time, or else in multiply-adds with INT8 at half


class SettingResult(TypedDict):
    """One setting of one lever."""

    levers: dict[str, float]
    cost: float  # as a share of the cost without it
    timed: float | None  # the share of the time, if it was timed
    loss: float  # in AP
    error: float  # the standard error of `loss`


class TrialResult(TypedDict):
    """One variant that was measured."""

    levers: dict[str, float]
    macs: int
    int8_share: float
    work: float  # multiply-adds, with those in INT8 counted half
    ms: float | None
    loss: float
    error: float
    options: str  # of `detrt export`
    on_front: bool
    chosen: bool


class TuneResult(TypedDict):
    """What `tune` returns.

    Example:
        result = tune("person.pth", "instances.json", "tuned.onnx")
        print(result["chosen"], result["report"])
    """

    model: str
    max_drop: float | None
    max_latency: float | None
    timed_on: str | None  # the back end
    frames: int  # that the search chose by
    chosen: dict[str, float] | None  # the levers
    held_out: HeldOutResult | None
    speed: SpeedResult | None
    report: str  # the path of the HTML page
    finished: bool  # false if the time limit cut the search short
    levers: dict[str, list[SettingResult]]
    bases: dict[str, dict[str, float]]  # for each of `levers`, the variant that it was measured on
    trials: list[TrialResult]
    summary: list[str]
