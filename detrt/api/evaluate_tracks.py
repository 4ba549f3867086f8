"""`evaluate` on a video: scores its tracks against MOTChallenge labels, or against those of the every-frame run."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from detrt.api.arguments import EvaluateArguments
from detrt.api.detector import Detector
from detrt.api.models.backends import require_runnable
from detrt.core.canvas import Size
from detrt.core.classes import class_mask, learnt_classes, name_key
from detrt.core.detections import Detections, Image
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.options import as_list
from detrt.core.progress import Pace
from detrt.datasets.mot import TrackLabels
from detrt.datasets.options import SamplingOptions
from detrt.evaluation.hota import score_tracks
from detrt.evaluation.results import EvaluateResult
from detrt.runtime.backend import Pending
from detrt.runtime.options import DEFAULT_CONF
from detrt.runtime.stages import ClassFilter
from detrt.tracking.options import TrackingOptions
from detrt.video.feeds import Feeds
from detrt.video.sources import Source
from detrt.video.sources.media import media_kind

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 5
_LABEL_SUFFIXES = (".txt", ".csv")
_NOT_FOR_TRACKS = ("against", "worst", "images", "size")


@dataclass
class _TrackedVideo:
    """What a run gave for each frame."""

    found: list[Detections] = field(default_factory=list)
    detected: list[bool] = field(default_factory=list)


class _ScoredDetector(Detector):
    """Keeps what the model gives in a first run on a video, so that a second need not detect those frames again."""

    def __init__(self, arguments: EvaluateArguments, frame: Size) -> None:
        conf = DEFAULT_CONF if arguments.conf is None else arguments.conf
        like = frame if require_runnable(arguments.model) else None
        super().__init__(arguments.model, conf, arguments.classes, arguments.backend, like)
        self._kept: deque[Detections] = deque()  # in the order of their frames
        self._is_kept: Iterator[bool] | None = None  # in the second run, for each frame to come

    def keep_only(self, classes: Sequence[str]) -> None:
        """As `classes` does, for a choice that depends on the loaded model."""
        self._class_filter = ClassFilter(class_mask(classes, self.labels))

    def track(self, video: Source, frames: int, options: TrackingOptions) -> _TrackedVideo:
        run = _TrackedVideo()
        feeds = Feeds([video])
        pace = Pace(_SECONDS_BETWEEN_REPORTS)
        with closing(self.results(feeds, options)) as batches:
            for batch in batches:
                run.found += [result.found for result in batch]
                run.detected += [result.detected for result in batch]
                if pace.due():
                    log.info("  %d of %d frames", len(run.found), frames)
        feeds.raise_failures()
        return run

    def track_every_frame(self, video: Source, first: _TrackedVideo, look_ahead: bool) -> _TrackedVideo:
        """The second run. The one that skips comes `first`, since `auto` goes by how long the model takes."""
        self._is_kept = iter(first.detected)
        return self.track(video, len(first.found), TrackingOptions(track=True, look_ahead=look_ahead))

    def _submit(self, frames: Sequence[Image], live: bool = False) -> Pending:
        if self._is_kept is None:
            return partial(self._keep, super()._submit(frames, live))
        known = [self._kept.popleft() if next(self._is_kept) else None for _ in frames]
        new = [frame for frame, found in zip(frames, known, strict=True) if found is None]
        return partial(_merged, known, super()._submit(new, live) if new else None)

    def _keep(self, pending: Pending) -> list[Detections]:
        found = pending()
        self._kept.extend(found)
        return found


def _merged(known: Sequence[Detections | None], pending: Pending | None) -> list[Detections]:
    """The `pending` detections fill the gaps among the `known`."""
    detected = iter(pending() if pending else ())
    return [next(detected) if found is None else found for found in known]


def is_of_tracks(arguments: EvaluateArguments) -> bool:
    has_track_labels = any(Path(str(name)).suffix.lower() in _LABEL_SUFFIXES for name in as_list(arguments.data))
    return bool(arguments.video or arguments.tracks or has_track_labels)


def evaluate_tracks(arguments: EvaluateArguments) -> EvaluateResult:
    _require_consistent(arguments)
    video, labels_path = _video_and_labels(arguments)
    if labels_path:
        require_file(labels_path)
    size = video.frame_size()
    with closing(_ScoredDetector(arguments, size)) as detector:
        classes = _classes(arguments.classes, detector.labels, is_labelled=labels_path is not None)
        if labels_path:
            detector.keep_only(classes)
        labels = TrackLabels.load(labels_path, classes) if labels_path else None
        frames = sum(1 for _ in video.frames())  # a damaged or unfitting video is refused before the slow part
        if labels:
            labels.require_size(size, video.name)
            labels.require_length(frames, video.name)

        every = arguments.every or (1 if labels else "auto")
        run = detector.track(video, frames, TrackingOptions(every=every, look_ahead=arguments.look_ahead))
        if labels is None:
            log.info("Detecting the %d other frames, to compare with.", run.detected.count(False))
            reference = detector.track_every_frame(video, run, arguments.look_ahead)
            labels = TrackLabels.of_tracks(reference.found, Path(video.address))

    figures = score_tracks(labels, run.found)
    return EvaluateResult(
        model=str(arguments.model),
        images=frames,
        video=video.name,
        labels=str(labels_path) if labels_path else None,
        tracked_classes=classes if arguments.classes or labels_path else None,
        every=every,
        detected_share=sum(run.detected) / frames,
        ap=figures["ap"],
        ap50=figures["ap50"],
        hota=figures["hota"],
        deta=figures["deta"],
        assa=figures["assa"],
    )


def _require_consistent(arguments: EvaluateArguments) -> None:
    given = arguments.given()
    unused = [name for name in _NOT_FOR_TRACKS if name in given] + list(arguments.given(SamplingOptions))
    if unused:
        raise DetrtError(f"Tracks are scored as `detrt run` gives them, on a whole video. Leave out --{unused[0]}.")


def _video_and_labels(arguments: EvaluateArguments) -> tuple[Source, Path | None]:
    """With no --video, --data is the video."""
    data = [str(name) for name in as_list(arguments.data)]
    if len(data) > 1:
        raise DetrtError("Tracks are scored on one video at a time. Leave out the other --data.")
    suffix = Path(data[0]).suffix.lower() if data else ""
    if suffix == ".json":
        raise DetrtError(f"{data[0]} is a COCO file, which has no tracks. Give MOTChallenge labels, such as gt.txt.")
    if not arguments.video:
        if suffix in _LABEL_SUFFIXES:
            raise DetrtError(f"{data[0]} is taken for the labels of a video's tracks. Name that video with --video.")
        return _video(data[0]), None
    if data and Path(data[0]).is_file() and media_kind(data[0]):
        raise DetrtError(f"With --video, --data names the labels, and {data[0]} is a video or image. Leave it out.")
    return _video(str(arguments.video)), Path(data[0]) if data else None


def _video(name: str) -> Source:
    if Path(name).is_dir():
        raise DetrtError(
            f"{name} is a folder, and tracks need a video. To make one of MOTChallenge's frames: "
            "ffmpeg -framerate 30 -i img1/%06d.jpg -crf 12 clip.mp4"
        )
    source = Source.parse(name)
    if source.kind != "video":
        what = "a live source" if source.live else "an image"
        raise DetrtError(f"{source.name} is {what}. Tracks are scored on a video file.")
    return source


def _classes(asked: Sequence[str] | None, labels: Sequence[str], is_labelled: bool) -> list[str]:
    """The names of the classes to track. MOTChallenge's labels are of people."""
    if asked:
        return [label for label, is_asked in zip(labels, class_mask(asked, labels), strict=True) if is_asked]
    learnt = list(learnt_classes(labels).values())
    if not is_labelled or len(learnt) == 1:
        return learnt
    people = [label for label in learnt if name_key(label) in ("person", "pedestrian")]
    if not people:
        raise DetrtError(f"The model has no class person. Name the labelled one with --classes: {', '.join(learnt)}.")
    return people
