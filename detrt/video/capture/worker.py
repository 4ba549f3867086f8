"""The capture process: takes a job on stdin, and fills shared memory with frames as a socket asks for them."""

import os
import pickle
import socket
import sys
from collections.abc import Generator
from contextlib import closing, suppress

import cv2
import numpy as np

from detrt.core.background import in_background
from detrt.core.bootstrap import exit_with_parent
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.video.capture import ffmpeg, opencv
from detrt.video.capture.job import ERROR_MARK, HEADER, REQUEST, SECONDS_TO_EXIT, CaptureJob, FrameHeader, RawFrame
from detrt.video.capture.memory import FrameBuffer, anonymous_file
from detrt.video.capture.settings import Thinner
from detrt.video.frame import DEFAULT_RATE

_HIGHEST_RATE = 1000  # a higher one is a clock's rate, not a camera's


def _numbered(job: CaptureJob) -> Generator[tuple[int, RawFrame], None, None]:
    """A frame that came too late to decode still takes a number, so that it counts as dropped."""
    reader = opencv if job.reader in ("gstreamer", "v4l2") else ffmpeg
    thinner = Thinner(job.settings.fps)
    with closing(reader.raw_frames(job)) as frames:
        kept = (frame for frame in frames if thinner.keeps(frame.captured))
        for index, frame in enumerate(kept):
            if frame.pixels:
                yield index, frame


def _copy(image: Image, target: Image) -> None:
    """The frame's one copy, which also drops the padding of rows and of BGRx pixels."""
    if image.shape[2] == 4:
        cv2.cvtColor(image, cv2.COLOR_BGRA2BGR, dst=target)
    else:
        np.copyto(target, image)


class _Sender:
    """Answers requests for frames, through shared memory where that can be had."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._buffers: dict[int, Image] = {}

    def answer(self, request: bytes, image: Image, index: int, captured: float, rate: float) -> None:
        number, anew = REQUEST.unpack(request)
        height, width = image.shape[:2]
        shape = height, width, 3
        descriptors = []
        shared = not anew and self._buffers[number].shape == shape
        if not shared:
            descriptor = anonymous_file(3 * width * height)
            if descriptor is not None:
                self._buffers[number] = FrameBuffer(descriptor, shape).lend()
                descriptors.append(descriptor)
                shared = True
        target = self._buffers[number] if shared else np.empty(shape, np.uint8)
        _copy(image, target)
        header = FrameHeader(width, height, index, captured, rate, shared)
        socket.send_fds(self._channel, [HEADER.pack(*header)], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        if not shared:
            self._channel.sendall(target.data)


def _send_frames(job: CaptureJob, channel: socket.socket) -> None:
    sender = _Sender(channel)
    with closing(in_background(_numbered(job), drop=True)) as newest:
        while request := channel.recv(REQUEST.size, socket.MSG_WAITALL):
            numbered = next(newest, None)
            if numbered is None:
                return
            index, frame = numbered
            assert frame.pixels
            image = job.settings.adjust(frame.pixels())
            rate = frame.rate if 0 < frame.rate <= _HIGHEST_RATE else DEFAULT_RATE
            sender.answer(request, image, index, frame.captured, job.settings.thinned_rate(rate))


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    exit_with_parent(status=0, grace_seconds=SECONDS_TO_EXIT)
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        with suppress(ConnectionError):
            channel.sendall(b"!")  # the imports are done, so the deadline may start
            _send_frames(job, channel)
    except DetrtError as error:
        print(f"\n{ERROR_MARK}{error}", flush=True)
    os._exit(0)
