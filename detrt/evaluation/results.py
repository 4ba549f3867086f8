"""The keys of what `evaluate` and `bench` return, and their commands' `--json` writes. docs/measuring.md has more."""

from typing import Literal, TypedDict


class ApChange(TypedDict):
    """One model's AP less another's, with its 95% interval."""

    ap: float
    low: float
    high: float


class DifferenceResult(ApChange):
    text: str


class AgreementResult(TypedDict):
    share: float | None  # None if neither model found anything
    drift: float | None
    matched: int
    swapped: int
    missed: int
    extra: int
    text: str


class WorstFrame(TypedDict):
    frame: str
    picture: str


class AccuracyFigures(TypedDict, total=False):
    """On a scale of 0 to 100. A figure is None if the data has no such objects."""

    # With labels.
    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    classes: dict[str, float | None]
    # With a panoptic model and a panoptic label file.
    pq: float | None
    sq: float | None
    rq: float | None
    pq_things: float | None
    sq_things: float | None
    rq_things: float | None
    pq_stuff: float | None
    sq_stuff: float | None
    rq_stuff: float | None
    pq_classes: dict[str, float]


class ModelAccuracy(AccuracyFigures):
    model: str


class _OptionalEvaluationKeys(TypedDict, total=False):
    left_out: dict[str, int]  # with labels: the boxes of each category that was not scored
    against: ModelAccuracy
    difference: DifferenceResult  # with `against` and labels
    agreement: AgreementResult  # with `against`
    worst: list[WorstFrame]  # with `against` and `worst`
    # For a video's tracks, beside `ap` and `ap50`.
    video: str
    labels: str | None  # None if the tracks of the every-frame run took their place
    tracked_classes: list[str] | None  # None for all
    every: int | Literal["auto"]
    detected_share: float  # of the frames, from 0 to 1
    hota: float | None
    deta: float | None
    assa: float | None


class EvaluateResult(ModelAccuracy, _OptionalEvaluationKeys):
    """What `evaluate` returns.

    Example:
        result = evaluate("model.onnx", "instances.json")
        print(result["ap"], result["classes"])
    """

    images: int


class TrackFigures(TypedDict):
    """On a scale of 0 to 100. All are None if there is no object to find."""

    ap: float | None
    ap50: float | None
    hota: float | None
    deta: float | None
    assa: float | None


class Percentiles(TypedDict):
    """In milliseconds."""

    p50: float
    p90: float
    p99: float


class ClockRange(TypedDict):
    """In megahertz."""

    min: float
    median: float
    max: float


class LayerTime(TypedDict):
    name: str
    ms: float


class HardwareFigures(TypedDict, total=False):
    """None for what could not be read."""

    clock_mhz: ClockRange | None
    peak_celsius: float | None
    throttling: list[str] | None  # the causes
    peak_gpu_mb: float | None
    joules_per_frame: float | None


class SpeedFigures(HardwareFigures, total=False):
    backend: str
    canvas: tuple[int, int]
    batch: int
    samples: int  # the number of frames timed
    frame_to_boxes_ms: Percentiles
    throughput_fps: float
    engine_ms: Percentiles
    engine_fps: float
    stages_ms: dict[str, Percentiles]
    holds_rate: bool | None  # None without `fps`
    ap: float | None  # with `data`
    layers: list[LayerTime]  # with `layers`; the slowest first


class BenchRow(SpeedFigures):
    """One model at one precision. One that was refused has only these keys."""

    model: str
    precision: str
    refused: str | None  # why it could not be made


class MachineFacts(TypedDict):
    """None for what could not be read."""

    gpu: str | None
    cpu: str | None
    cores: int
    peak_host_mb: float
    detrt: str
    python: str
    driver: str | None
    power_mode: str | None
    energy_of: str | None  # what the joules cover


class BenchResult(TypedDict):
    """What `bench` returns.

    Example:
        for row in bench("model.onnx")["results"]:
            print(row["precision"], row["frame_to_boxes_ms"]["p50"])
    """

    machine: MachineFacts
    frame_size: tuple[int, int]
    fps: float | None
    streams: int | None
    results: list[BenchRow]
