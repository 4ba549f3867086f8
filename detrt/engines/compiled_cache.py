"""Where TensorRT's timings and TensorRT-RTX's compiled kernels are kept between runs."""

import hashlib
import logging
from contextlib import suppress

from detrt.core.cache import loose_file
from detrt.core.files import atomic

log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size


def _with_digest(data: bytes) -> bytes:
    """TensorRT checks only the header, and damage would spoil every later use."""
    return hashlib.sha256(data).digest() + data


class CompiledCache:
    """It only saves time, so one that cannot be read or written is no error."""

    def __init__(self, kind: str, *key: object) -> None:
        self._path = loose_file(kind, key)

    def read(self) -> bytes:
        """Empty if it is missing or damaged."""
        stored = b""
        with suppress(OSError):
            stored = self._path.read_bytes()
            self._path.touch()  # as recently used
        body = stored[_DIGEST_SIZE:]
        return body if stored == _with_digest(body) else b""

    def write(self, data: memoryview | None) -> None:
        if data is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(self._path) as draft:
                draft.write_bytes(_with_digest(bytes(data)))
        except OSError as error:
            log.warning("TensorRT's kernels cannot be cached (%s). Set DETRT_CACHE to a writable folder.", error)
