"""A back end that knows frames by their pixels, and gives the detections that it was told for each."""

import time
import zlib

import numpy as np

from detrt.core.canvas import ResizeRule
from detrt.core.manifest import Manifest


def fingerprint(image):
    return zlib.crc32(np.ascontiguousarray(image[::5, ::37]))


class ReplayBackend:
    """`known` has Detections by fingerprint. Like a GPU, it takes `seconds` over a batch and meanwhile needs no CPU."""

    description = "recorded detections"

    def __init__(self, known, labels, seconds=0.0, batch=1):
        rule = ResizeRule("detr", stretch=(64, 64))
        self.manifest = Manifest("detr", "none", tuple(labels), (64, 64), batch, rule, (0,) * 3, (1,) * 3, 1000, 0.0)
        self.known = known
        self._seconds = seconds
        self._free = 0.0  # when the last batch will be done

    def key(self, image):
        return fingerprint(image)

    def submit(self, frames):
        done = self._free = max(self._free, time.perf_counter()) + self._seconds
        found = [self.known[self.key(frame)] for frame in frames]

        def wait():
            time.sleep(max(done - time.perf_counter(), 0))
            return found

        return wait

    def close(self):
        pass
