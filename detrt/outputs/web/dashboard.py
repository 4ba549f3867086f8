"""What the web server shows. Detection only leaves its newest results here; viewers' threads do the rest."""

import base64
import threading
import time
from collections.abc import Sequence
from typing import Any

import cv2

from detrt.core.detections import size_of
from detrt.outputs.overlay import class_colour
from detrt.outputs.writers import OutputWriter
from detrt.runtime.pipeline import Result
from detrt.video.capture.settings import fit_within
from detrt.video.status import Status

LOWEST_CONFIDENCE = 0.05  # of the slider
STUCK_SECONDS = 60
_PREVIEW = 1280, 1280
_PREVIEW_SECONDS = 1 / 15  # however many watch, a source is encoded at most this often
_WAIT_SECONDS = 0.5


class Dashboard:
    def __init__(self, statuses: Sequence[Status], writers: Sequence[OutputWriter]) -> None:
        self.statuses, self.writers = statuses, writers
        self.model, self.conf = "", 0.5
        self.newest: dict[Status, Result] = {}
        self._posted, self._encoding = threading.Event(), threading.Lock()
        self._previews: dict[Status, tuple[float, dict[str, Any]]] = {}

    def post(self, result: Result) -> None:
        self.newest[result.status] = result
        posted, self._posted = self._posted, threading.Event()
        posted.set()

    def problems(self) -> list[str]:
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
        posted = self._posted
        if all(_id_of(result) in seen for result in list(self.newest.values())):
            posted.wait(_WAIT_SECONDS)
        sources = []
        for status in self.statuses:
            figures = ("name", "live", "state", "problem", "fps", "latency", "dropped", "reconnections")
            preview = self._preview(status)
            fresh = preview if preview and preview["id"] not in seen else None
            sources.append({name: getattr(status, name) for name in figures} | {"frame": fresh})
        return {
            "model": self.model,
            "conf": self.conf,
            "lowest": min(LOWEST_CONFIDENCE, self.conf),
            "warnings": [writer.problem for writer in self.writers if writer.problem],
            "sources": sources,
        }

    def _preview(self, status: Status) -> dict[str, Any] | None:
        with self._encoding:
            made, preview = self._previews.get(status, (0.0, None))
            result, now = self.newest.get(status), time.monotonic()
            if result and (not preview or (preview["id"] != _id_of(result) and now - made >= _PREVIEW_SECONDS)):
                preview = self._encode(result)
                self._previews[status] = now, preview
            return preview

    def _encode(self, result: Result) -> dict[str, Any]:
        """With no overlay: the page draws that, so that each viewer has a slider of their own."""
        image = result.frame.image
        small = fit_within(image, _PREVIEW) if max(image.shape) > max(_PREVIEW) else image
        jpeg = cv2.imencode(".jpg", small, (cv2.IMWRITE_JPEG_QUALITY, 80))[1]
        records = result.candidates[result.candidates.confidence >= min(LOWEST_CONFIDENCE, self.conf)].to_records()
        return {
            "id": _id_of(result),
            "jpeg": base64.b64encode(jpeg).decode(),
            "size": size_of(image),
            "detections": [record | {"rgb": class_colour(record["class_id"])[::-1]} for record in records],
        }


def _id_of(result: Result) -> str:
    return str(round(1e9 * result.frame.captured))
