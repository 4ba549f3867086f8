"""The trackers of the `trackers` package at their defaults, and ByteTrack with a detector on every Nth frame."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import supervision
import trackers

from benchmarks.tracking.clips import LABELS, PERSON, Clip
from detrt.core.detections import Detections, Image

TRACKERS = {
    "ByteTrack": trackers.ByteTrackTracker,
    "OC-SORT": trackers.OCSORTTracker,
    "BoT-SORT": trackers.BoTSORTTracker,
}
FLOORS = (0.1, 0.9)  # of the confidence of the detections that a peer is given


def _update(tracker: Any, found: Detections, floor: float, image: Image | None = None) -> Detections:
    people = found[(found.class_id == PERSON) & (found.confidence >= floor)]
    given = supervision.Detections(people.xyxy, confidence=people.confidence, class_id=people.class_id)
    tracked = tracker.update(given, image)
    tracked = tracked[tracked.tracker_id >= 0]
    confidence = np.ones(len(tracked)) if tracked.confidence is None else tracked.confidence
    classes = np.full(len(tracked), PERSON, np.int32)
    ids = tracked.tracker_id.astype(np.int32)
    return Detections(np.float32(tracked.xyxy), np.float32(confidence), classes, LABELS, tracker_id=ids)


def on_every_frame(name: str, clip: Clip, floor: float) -> list[Detections]:
    tracker = TRACKERS[name](frame_rate=clip.first.rate)
    if name != "BoT-SORT":  # which alone looks at the pixels, for the camera's motion
        return [_update(tracker, found, floor) for found in clip.detections]
    frames = zip(clip.detections, clip.frames(), strict=True)
    return [_update(tracker, found, floor, frame.image) for found, frame in frames]


def with_stride(
    detections: Iterable[Detections | None], rate: float, stride: int, extrapolate: bool
) -> Iterator[Detections]:
    """`detections` is None between strides. The boxes are then held, or moved by the Kalman filter's velocity."""
    tracker = trackers.ByteTrackTracker(frame_rate=rate / stride)
    for index, found in enumerate(detections):
        if found is not None:
            tracked = _update(tracker, found, FLOORS[0])
            states = {track.tracker_id: track.state_estimator.kf.state.ravel() for track in tracker.tracks}
            velocity = np.float32([states[id_][4:] for id_ in tracked.tracker_id]).reshape(-1, 4)  # in a stride
        progress = index % stride / stride if extrapolate else 0
        yield replace(tracked, xyxy=tracked.xyxy + progress * velocity)
