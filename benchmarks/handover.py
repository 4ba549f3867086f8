"""What a live 1080p frame costs the host between the decoder and the GPU, in CPU time and copies.

python -m tests.doubles.machine 11.4 python -m benchmarks.handover tests/formats/v2/model.onnx

The real capture process, `Detector.stream` and CUDA binding run. The decoder is replaced by frames that are decoded
already, and the GPU does nothing. Frames take turns in a set larger than the CPU's cache.
"""

import argparse
import ctypes
import itertools
import os
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import av
import cv2

from detrt import Detector
from detrt.core.files import SAMPLE_PHOTO
from detrt.video.capture import ffmpeg, process, worker
from tests.support.cameras import capture_processes

SIZE = 1920, 1080
FPS = 30
DISTINCT_FRAMES = 16
ROUNDS = 7
FRAMES_IN_A_ROUND = 60
FORMATS = {"bgr24": "no conversion", "yuv420p": "as from the CPU's decoder", "nv12": "as from NVDEC"}


def capture_process() -> None:
    """detrt's own, on a stream whose packets cost nothing to decode."""
    image = cv2.resize(cv2.imread(str(SAMPLE_PHOTO)), SIZE)
    frames = [
        av.VideoFrame.from_ndarray(image, format="bgr24").reformat(format=os.environ["PIXEL_FORMAT"])
        for _ in range(DISTINCT_FRAMES)
    ]

    def demux(stream: object) -> Iterator[Any]:
        for frame in itertools.cycle(frames):
            time.sleep(1 / FPS)
            yield SimpleNamespace(is_keyframe=True, decode=lambda frame=frame: [frame])

    streams = av.open(str(SAMPLE_PHOTO)).streams
    container = mock.MagicMock(streams=streams, demux=demux)
    container.__enter__.return_value = container
    with mock.patch.object(ffmpeg, "open_input", return_value=container):
        worker.main()


def cpu_seconds(pid: int) -> float:
    """Of all the threads of a process, with the kernel's work for them."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def copies_of(frames: Iterator[Any]) -> list[str]:
    """Follows the pixels of a frame, by where they lie."""
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.hostLastUpload.restype = ctypes.c_void_p
    with mock.patch.object(socket, "recv_fds", wraps=socket.recv_fds) as receive:
        frame, _ = next(frames)
    through_socket = max(call.args[1] for call in receive.call_args_list) > frame.image.shape[1]
    copies = ["into a buffer", "into the socket", "out of it"] if through_socket else ["into shared memory"]
    return copies if cuda.hostLastUpload() == frame.image.ctypes.data else [*copies, "into pinned memory"]


def measure(detect: Detector, pixel_format: str) -> None:
    os.environ["PIXEL_FORMAT"] = pixel_format
    idle = ctypes.CDLL("libcuda.so.1").hostIdleGraphs
    with closing(detect.stream("rtsp://127.0.0.1/unused", hardware=False, timeout=60)) as frames:
        idle(0)
        for _ in itertools.islice(frames, 12):
            pass
        idle(1)
        pids = [*capture_processes(), os.getpid()]
        rounds = []
        for _ in range(ROUNDS):
            before = list(map(cpu_seconds, pids))
            for _ in itertools.islice(frames, FRAMES_IN_A_ROUND):
                pass
            rounds.append([cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)])
        capture, ours = (1000 * statistics.median(each) / FRAMES_IN_A_ROUND for each in zip(*rounds, strict=True))
        print(f"{pixel_format:8} {capture + ours:5.2f} ms: {capture:.2f} to capture, {ours:.2f} in the program", end="")
        print(f" ({FORMATS[pixel_format]})")
        copies = copies_of(frames)
        print(f"         copies on the host before the upload: {len(copies)} ({', '.join(copies)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    script = "import detrt.video.capture.worker; from benchmarks.handover import capture_process; capture_process()"
    with (
        mock.patch.object(process, "command", lambda: [sys.executable, "-c", script]),
        Detector(args.model, backend="tensorrt") as detect,
    ):
        for pixel_format in FORMATS:
            measure(detect, pixel_format)


if __name__ == "__main__":
    main()
