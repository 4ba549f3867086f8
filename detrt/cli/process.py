"""What the detrt command sets up for its whole process: its messages and its signals."""

import logging
import math
import signal
import sys
import time
from typing import Any, TextIO

from detrt.core.masking import masked, remember_login

_SECONDS_BETWEEN_STOPS = 5


class _MaskedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(masked(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno == logging.WARNING else "") + record.getMessage()


def set_up_messages() -> None:
    """Logs, usage errors, warnings and tracebacks all go through stderr, so secrets are masked there."""
    for argument in sys.argv[1:]:
        remember_login(argument.partition("=")[2] if argument.startswith("--") else argument)
    if sys.stderr:
        sys.stderr = _MaskedStream(sys.stderr)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("detrt")
    log.handlers = [handler]
    log.propagate = False


def stop_on_signals() -> None:
    """SIGTERM and SIGHUP finish the outputs, as Ctrl-C does. Under nohup, SIGHUP stays ignored."""
    stopped_at = -math.inf

    def stop(*_: object) -> None:
        # A closed terminal or a logout sends several at once, and a second would cut the finishing short.
        nonlocal stopped_at
        if time.monotonic() > stopped_at + _SECONDS_BETWEEN_STOPS:
            stopped_at = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, stop)
