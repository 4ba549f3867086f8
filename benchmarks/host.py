"""The host's share of a frame in `Detector`, through the real CUDA binding, with a GPU that does nothing.

python -m tests.doubles.machine 11.4 python -m benchmarks.host model.onnx
"""

import argparse
import ctypes
import time
import tracemalloc
from unittest import mock

import cv2
import numpy as np

from detrt import Detector
from detrt.core.files import SAMPLE_PHOTO
from detrt.runtime.gpu.slots import BatchSetup
from detrt.video.sources import read_image


class Pinned:
    """Times the one copy of the frame, where it happens."""

    seconds = 0.0

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self.size = memory.size

    def __setitem__(self, everything: object, frame: np.ndarray) -> None:
        began = time.perf_counter()
        self._memory[...] = frame
        Pinned.seconds = time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    idle = ctypes.CDLL("libcuda.so.1").hostIdleGraphs
    timing = mock.patch(
        "detrt.runtime.gpu.backend.BatchSetup", lambda frames, *rest: BatchSetup(list(map(Pinned, frames)), *rest)
    )
    with timing, Detector(parser.parse_args().model, backend="tensorrt") as detect:
        for size in (320, 240), (1920, 1080), (3840, 2160):
            frame = cv2.resize(read_image(SAMPLE_PHOTO), size)
            samples = []
            idle(0)
            found = [detect(frame) for _ in range(4)][-1]
            idle(1)  # the slots keep those results, so the work on them is real
            for _ in range(2000):
                began = time.perf_counter()
                detect(frame)
                samples.append((time.perf_counter() - began - Pinned.seconds, Pinned.seconds))
            tracemalloc.start()
            detect(frame)
            allocated = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            rest, copy = 1e6 * np.median(samples, 0)
            print(
                f"{size}, {len(found)} found: {rest:.0f} us beside a copy of {copy:.0f} us; {allocated} bytes allocated"
            )


if __name__ == "__main__":
    main()
