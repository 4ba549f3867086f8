"""How a reader says that it left part of a file out."""

import logging
from functools import lru_cache

from detrt.core.errors import DetrtError

log = logging.getLogger(__name__)


class DamagedError(DetrtError):
    """Raised after the last frame of a file that was read to its end, if some of it did not decode."""


@lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """Logs each message only once, since one command may read a file many times."""
    log.warning("%s", message)
