"""What the web server shows. Detection only leaves its newest results here; viewers' threads do the rest."""

import base64
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2

from detrt.core.detections import size_of
from detrt.outputs.overlay import colours_of
from detrt.outputs.writers import OutputWriter
from detrt.runtime.options import DEFAULT_CONF
from detrt.runtime.pipeline import Result
from detrt.video.capture.settings import fit_within
from detrt.video.status import Status

LOWEST_CONFIDENCE = 0.05  # of the slider
STUCK_SECONDS = 60
_PREVIEW_SIDE = 1280  # at most
_PREVIEW_SECONDS = 1 / 15  # however many watch, a source is encoded at most this often
_WAIT_SECONDS = 0.5  # for a new frame, before a viewer gets the figures alone
_JPEG_QUALITY = 80
_FIGURES = ("name", "live", "state", "problem", "fps", "latency", "dropped", "reconnections")  # of a Status


class _Preview(NamedTuple):
    made_at: float
    frame: dict[str, Any]  # as the page gets it

    def is_outdated(self, newest: Result, now: float) -> bool:
        return self.frame["id"] != _id_of(newest) and now >= self.made_at + _PREVIEW_SECONDS


class Dashboard:
    """The newest result and the status of each source, and the health of each output."""

    def __init__(self, statuses: Sequence[Status], writers: Sequence[OutputWriter]) -> None:
        self.statuses = statuses
        self.writers = writers
        self.model = ""  # its name, once it has loaded
        self.conf = DEFAULT_CONF
        self.newest: dict[Status, Result] = {}
        self._next_post = threading.Event()
        self._encoding = threading.Lock()
        self._previews: dict[Status, _Preview] = {}

    def post(self, result: Result) -> None:
        """Wakes the viewers who wait for a new frame."""
        self.newest[result.status] = result
        awaited = self._next_post
        self._next_post = threading.Event()
        awaited.set()

    def problems(self) -> list[str]:
        """For the health check."""
        found = [writer.problem for writer in self.writers if writer.problem]
        for status in self.statuses:
            since = status.waiting_since
            if status.state in ("connecting", "disconnected"):
                found.append(status.problem or f"{status.name} is not connected yet.")
            elif since and time.monotonic() - since > STUCK_SECONDS:
                found.append(f"The detector has taken no frame from {status.name} for over {STUCK_SECONDS} s.")
        return found

    def state(self, seen: Sequence[str]) -> dict[str, Any]:
        """Every source's figures, and its picture unless `seen` has that one's id. Waits briefly for a new one."""
        next_post = self._next_post
        has_seen_all = all(_id_of(result) in seen for result in list(self.newest.values()))
        if has_seen_all:
            next_post.wait(_WAIT_SECONDS)
        sources = []
        for status in self.statuses:
            figures = {name: getattr(status, name) for name in _FIGURES}
            frame = self._preview(status)
            is_unseen = frame is not None and frame["id"] not in seen
            sources.append(figures | {"frame": frame if is_unseen else None})
        return {
            "model": self.model,
            "conf": self.conf,
            "lowest": min(LOWEST_CONFIDENCE, self.conf),
            "warnings": [writer.problem for writer in self.writers if writer.problem],
            "sources": sources,
        }

    def _preview(self, status: Status) -> dict[str, Any] | None:
        with self._encoding:
            result = self.newest.get(status)
            if result is None:
                return None
            preview = self._previews.get(status)
            now = time.monotonic()
            if preview is None or preview.is_outdated(result, now):
                preview = _Preview(now, self._encode(result))
                self._previews[status] = preview
            return preview.frame

    def _encode(self, result: Result) -> dict[str, Any]:
        """With no overlay: the page draws that, so that each viewer has a slider of their own."""
        image = result.frame.image
        small = fit_within(image, (_PREVIEW_SIDE, _PREVIEW_SIDE)) if max(image.shape) > _PREVIEW_SIDE else image
        jpeg = cv2.imencode(".jpg", small, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1]
        is_tracked = result.found.tracker_id is not None
        shown = result.found
        if not is_tracked:
            shown = result.candidates[result.candidates.confidence >= min(LOWEST_CONFIDENCE, self.conf)]
        records = shown.to_records()
        for record, colour in zip(records, colours_of(shown), strict=True):
            record["rgb"] = colour[::-1]
        for record, points in zip(records, result.trails, strict=False):  # there are none without --trails
            record["trail"] = points.tolist()
        return {
            "id": _id_of(result),
            "jpeg": base64.b64encode(jpeg).decode(),
            "size": size_of(image),
            "tracked": is_tracked,
            "detections": records,
        }


def _id_of(result: Result) -> str:
    return str(round(1e9 * result.frame.captured))
