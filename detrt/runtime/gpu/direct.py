"""Lets the GPU upload a live frame straight from the memory that its capture process wrote."""

import logging

from detrt.core.detections import Image
from detrt.cuda.driver import CudaError, Driver, bytes_at
from detrt.video.capture.memory import FrameBuffer, buffer_of

log = logging.getLogger(__name__)


class RegisteredBuffers:
    """The frame buffers that were offered to the driver. Calls go inside its context, with no upload under way.

    Each is kept mapped until it has been unregistered.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._accepted: dict[FrameBuffer, bool] = {}

    def covers(self, image: Image) -> bool:
        """Whether `image` can be uploaded from its own memory. Registers a buffer that is being reused."""
        buffer = buffer_of(image)
        if buffer is None or buffer.retired or buffer.uses < 2:  # for a single frame, a copy is cheaper
            return False
        if buffer not in self._accepted:
            self._release([old for old in self._accepted if old.retired])
            self._accepted[buffer] = self._register(buffer)
        return self._accepted[buffer]

    def _register(self, buffer: FrameBuffer) -> bool:
        try:
            self._driver.register(bytes_at(buffer.address, buffer.size))
        except CudaError as error:
            log.debug("Live frames are copied on their way to the GPU, because %s.", error)
            return False
        return True

    def _release(self, buffers: list[FrameBuffer]) -> None:
        for buffer in buffers:
            if self._accepted.pop(buffer):
                self._driver.unregister(bytes_at(buffer.address, buffer.size))

    def close(self) -> None:
        self._release(list(self._accepted))
