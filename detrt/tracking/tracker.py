"""Keeps one source's tracks: optical flow carries them from frame to frame, and detections correct them.

Each of a box's four numbers has a Kalman filter of its own, in which flow is the prediction.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Detections
from detrt.tracking import appearance
from detrt.tracking.association import Sightings, associate, newcomers, sightings_in
from detrt.tracking.boxes import Floats, contain, from_xyxy, points_in, to_xyxy
from detrt.tracking.changes import Changes
from detrt.tracking.flow import BOX_POINTS, STILL, measure_flow, shifted_by
from detrt.tracking.picture import Picture
from detrt.tracking.tracks import FORGIVEN_MISSES, Tracks

# Carrying
FULL_SUPPORT = 0.5  # flow is trusted fully if this share of a box's points agree
LOST_TRUST = 0.3  # the flow of a lost track may be that of whatever hides it
FLOW_SECONDS = 1.0  # so it is given up after so long
VELOCITY_SECONDS = 0.4  # over which the velocity is averaged
SCORE_MARGIN = 0.1  # a track hides only those that score no more than this above it
EDGE = 0.03  # of its side: a box this near the frame's edge is cut off by it
SIZE_DRIFT = 0.5  # the variance that a box's sides gain in a second; its centre gains 1
BLIND_DRIFT = 2.0  # and how many times more they gain with no flow

# Correcting
DETECTION_VARIANCE = 0.1  # at full confidence
VELOCITY_GAIN = 0.3  # how much of a correction counts as motion, where flow is trusted
LEAP = 0.5  # of its sides: a track that was this far off takes its detection's box and motion outright
SCORE_SECONDS = 0.3  # over which the score is averaged
MOST_SCORE_RATE = 0.4  # the weight of one detection in it, however long after the last it comes
LOOK_SECONDS = 0.5  # and the appearance

# Starting and ending
SURE = 0.9  # a new track with this score is confirmed at once
CONFIRMING_SECONDS = 0.2  # any other must be detected for so long
FADING_SECONDS = 0.15  # of a lost track's confidence
HIDDEN_FADING_SECONDS = 0.4  # more, if other tracks hide it
DOUBT_SECONDS = 2.0  # over which a track that is found again loses score for its absence
STANDING_CHANGE = 0.3  # a missed object that does not move is still there if less of its box has changed
STANDING_SECONDS = 10.0  # at most, and no longer than it had been seen
MEMORY_SECONDS = 2.0  # for which any other can be found again

_SHORTEST_STEP = 1e-3  # seconds


class Tracker:
    """Its methods replace `tracks` and never change them, so a shallow copy of it is a snapshot."""

    def __init__(self, classes: int, ids: Iterator[int]) -> None:
        self.picture: Picture | None = None  # the newest
        self._classes = classes
        self._ids = ids
        self._next_key = 0
        self._camera = STILL  # its last motion
        self._last_detected: Picture | None = None
        nothing = np.zeros(0, np.float32)
        no_looks = nothing.reshape(0, appearance.LENGTH)
        self.tracks = self._started(Sightings(nothing.reshape(0, 4), nothing, nothing.astype(np.int32), no_looks), 0)

    def forget(self) -> None:
        """The next picture is of another scene."""
        self.tracks = self.tracks[np.zeros(len(self.tracks), bool)]
        self.picture = None
        self._camera = STILL
        self._last_detected = None

    def carry(self, picture: Picture) -> None:
        """Moves each track by its flow, or as far as that is unsure, by its velocity and the camera's motion."""
        previous, self.picture = self.picture, picture
        tracks = self.tracks
        if previous is None or not len(tracks):
            return
        seconds = max(picture.time - previous.time, _SHORTEST_STEP)
        centres = tracks.box[:, :2]
        coasting = tracks.velocity * seconds
        is_lost = tracks.is_lost
        is_hidden = _hidden_points(tracks)
        is_long_gone = is_lost & (picture.time - tracks.seen > FLOW_SECONDS)
        usable = ~is_hidden & ~is_long_gone[:, None]
        flow = measure_flow(previous, picture, tracks.box, coasting + shifted_by(self._camera, centres), usable)
        self._camera = flow.camera

        trust = np.minimum(flow.support / FULL_SUPPORT, 1) ** 2
        trust[is_lost] *= LOST_TRUST
        camera_shift = shifted_by(flow.camera, centres)
        own_shift = _blend(coasting, flow.shift - camera_shift, trust)
        camera_growth = np.log(np.hypot(*flow.camera[0, :2]))
        growth = camera_growth + trust * (flow.growth - camera_growth)
        box = np.hstack([centres + own_shift + camera_shift, tracks.box[:, 2:] * np.exp(growth)[:, None]])
        box = _held_at_edges(tracks.box, box, picture.frame_size, ~is_lost)

        rate = _rate(seconds, VELOCITY_SECONDS)
        is_new = tracks.hits == 1  # and so has no velocity yet
        velocity_rate = np.where(is_new, max(rate, 0.5), rate).astype(np.float32)
        drift = (1 + BLIND_DRIFT * (1 - trust))[:, None] * np.float32([1, 1, SIZE_DRIFT, SIZE_DRIFT])
        hidden = is_hidden.mean(1, dtype=np.float32)
        self.tracks = replace(
            tracks,
            box=box,
            variance=tracks.variance + seconds * drift,
            velocity=_blend(tracks.velocity, own_shift / seconds, velocity_rate),
            confidence=tracks.confidence * _fading(seconds, hidden) ** is_lost,
            hidden=hidden,
            trust=trust,
        )

    def update(self, found: Detections, conf: float) -> None:
        """Takes the newest picture's detections. One of at least `conf` may start a track."""
        picture = self.picture
        assert picture, "carry comes first"
        now = picture.time
        is_first = self._last_detected is None
        earlier = self._last_detected or picture
        self._last_detected = picture
        gap = max(now - earlier.time, _SHORTEST_STEP)

        seen = sightings_in(found, picture, conf)
        track_rows, seen_rows = associate(self.tracks, seen, now, conf)
        is_missed = np.ones(len(self.tracks), bool)
        is_missed[track_rows] = False
        tracks = (
            _detected(self.tracks[track_rows], seen[seen_rows], now, gap)
            + _missed(self.tracks[is_missed], earlier, picture, gap)
            + self._started(newcomers(seen, seen_rows, conf), now)
        )
        tracks = tracks[np.argsort(tracks.key)]

        is_proven = (
            (tracks.score >= SURE) | (tracks.seen - tracks.born > CONFIRMING_SECONDS - _SHORTEST_STEP) | is_first
        )
        for row in np.flatnonzero(is_proven & (tracks.tracker_id == 0)):
            tracks.tracker_id[row] = next(self._ids)
        self.tracks = tracks

    def _started(self, seen: Sightings, now: float) -> Tracks:
        count = len(seen)
        keys = self._next_key + np.arange(count)
        self._next_key += count
        votes = np.zeros((count, self._classes), np.float32)
        votes[np.arange(count), seen.class_id] = seen.score
        return Tracks(
            key=keys,
            tracker_id=np.zeros(count, np.int32),
            class_id=seen.class_id,
            confidence=seen.score,
            box=seen.box,
            variance=_variance_of(seen).repeat(4, 1),
            velocity=np.zeros((count, 2), np.float32),
            score=seen.score,
            votes=votes,
            look=seen.look,
            born=np.full(count, now, np.float64),
            seen=np.full(count, now, np.float64),
            hits=np.ones(count, np.int32),
            misses=np.zeros(count, np.int32),
            is_standing=np.zeros(count, bool),
            hidden=np.zeros(count, np.float32),
            trust=np.ones(count, np.float32),
        )


def _detected(tracks: Tracks, seen: Sightings, now: float, gap: float) -> Tracks:
    """Changes `tracks`, each by its own sighting. `gap` is the time since the detector last looked."""
    _correct_motion(tracks, seen, now)
    absence = np.where(tracks.is_lost, np.maximum(now - tracks.seen - gap, 0), 0)
    tracks.score *= np.exp(-absence / DOUBT_SECONDS)
    tracks.hits += 1
    _correct_identity(tracks, seen, gap)
    tracks.confidence[:] = tracks.score
    tracks.seen[:] = now
    tracks.misses[:] = 0
    tracks.is_standing[:] = False
    return tracks


def _correct_motion(tracks: Tracks, seen: Sightings, now: float) -> None:
    """The Kalman filter's update of the boxes, and what that says of their velocity."""
    error = seen.box - tracks.box
    has_leapt = (np.abs(error[:, :2]) > LEAP * seen.box[:, 2:]).any(1) & (tracks.misses == 0)
    gain = tracks.variance / (tracks.variance + _variance_of(seen))
    gain[has_leapt] = 1
    correction = gain * error
    tracks.box += correction
    tracks.variance[:] = gain * _variance_of(seen)

    trust = np.where(has_leapt, 0, tracks.trust)
    velocity_gain = 1 - (1 - VELOCITY_GAIN) * trust
    memory = np.where(has_leapt, 0, VELOCITY_SECONDS * (1 - 1 / tracks.hits))  # none at its second detection
    seconds = np.maximum(now - tracks.seen, memory).clip(_SHORTEST_STEP)
    tracks.velocity += (velocity_gain / seconds)[:, None] * correction[:, :2]


def _correct_identity(tracks: Tracks, seen: Sightings, gap: float) -> None:
    """The running means of score and appearance, and the vote on the class."""
    plain_mean = (1 / tracks.hits).astype(np.float32)  # the rate while a track is young
    score_rate = np.maximum(min(_rate(gap, SCORE_SECONDS), MOST_SCORE_RATE), plain_mean)
    tracks.score += score_rate * (seen.score - tracks.score)
    look_rate = np.clip(_rate(gap, LOOK_SECONDS), plain_mean, 0.5)
    tracks.look = _blend(tracks.look, seen.look, look_rate)
    tracks.votes[np.arange(len(tracks)), seen.class_id] += seen.score
    tracks.class_id[:] = tracks.votes.argmax(1)


def _missed(tracks: Tracks, earlier: Picture, picture: Picture, gap: float) -> Tracks:
    """Changes `tracks`, and returns those that live on. `earlier` is the picture of the detection before this."""
    was_there = ~tracks.is_lost
    tracks.misses += 1
    unseen = picture.time - tracks.seen
    is_forgiven = tracks.misses <= FORGIVEN_MISSES
    may_stand = is_forgiven | (unseen < np.minimum(tracks.seen - tracks.born, STANDING_SECONDS))
    tracks.is_standing = was_there & may_stand & ~tracks.is_moving
    if tracks.is_standing.any():
        tracks.is_standing &= Changes(earlier, picture).shares(tracks.box) < STANDING_CHANGE
    has_left = was_there & ~tracks.is_standing  # in the middle of the gap, on average
    tracks.confidence[has_left] *= _fading(gap / 2, tracks.hidden[has_left])

    centres = tracks.box[:, :2]
    is_in_frame = ((centres >= 0) & (centres <= picture.frame_size)).all(1)
    is_remembered = tracks.is_standing | (unseen < MEMORY_SECONDS) | (is_forgiven & ~tracks.is_moving)
    is_flicker = (tracks.tracker_id == 0) & (tracks.misses > np.minimum(tracks.hits, FORGIVEN_MISSES))
    return tracks[is_in_frame & is_remembered & ~is_flicker]


def _held_at_edges(old: Floats, new: Floats, frame: Size, may_grow: NDArray[np.bool_]) -> Floats:
    """A box that the frame's edge cuts off grows as its object comes in, since more of that is still outside."""
    outwards = np.float32([-1, -1, 1, 1])
    edges = np.float32([0, 0, *frame])
    before = to_xyxy(old)
    after = to_xyxy(new)
    is_cut_off = (before - edges) * outwards > -EDGE * np.tile(old[:, 2:], 2)
    moves_in = ((after - before) * outwards < 0) & ((after - edges) * outwards < 0)
    return from_xyxy(np.where(is_cut_off & moves_in & may_grow[:, None], before, after))


def _hidden_points(tracks: Tracks) -> NDArray[np.bool_]:
    """Which of each track's BOX_POINTS are behind another of its class: [N, P]. The lower of two boxes is nearer."""
    bottom = tracks.box[:, 1] + tracks.box[:, 3] / 2
    is_behind = (bottom[:, None] < bottom) | tracks.is_lost[:, None]  # [N, N]: the row's track, behind the column's
    is_behind &= (tracks.class_id[:, None] == tracks.class_id) & ~tracks.is_lost
    is_behind &= tracks.score[:, None] <= tracks.score + SCORE_MARGIN
    return (contain(tracks.box, points_in(tracks.box, BOX_POINTS)) & is_behind[:, None]).any(2)


def _variance_of(seen: Sightings) -> Floats:
    """[N, 1]. The boxes of weak detections are far less exact."""
    return DETECTION_VARIANCE / np.maximum(seen.score[:, None], 0.3) ** 3


def _fading(seconds: float, hidden: Floats) -> Floats:
    return np.exp(-seconds / (FADING_SECONDS + HIDDEN_FADING_SECONDS * hidden))


def _rate(seconds: float, memory: float) -> float:
    """The weight of the newest value in a running mean over `memory` seconds."""
    return 1 - float(np.exp(-seconds / memory))


def _blend(old: Floats, new: Floats, weights: Floats) -> Floats:
    """With one weight for each row."""
    return old + weights[:, None] * (new - old)
