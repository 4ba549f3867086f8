"""Paces the progress messages of long work."""

import time


class Pace:
    """Says when another interval of `seconds` has passed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._began = time.monotonic()
        self._reported = self._began

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def due(self) -> bool:
        """True at most once in each interval, and never in the first."""
        now = time.monotonic()
        if now <= self._reported + self._seconds:
            return False
        self._reported = now
        return True
