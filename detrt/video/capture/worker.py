"""The capture process: takes a job on stdin, and fills shared memory with frames as a socket asks for them."""

import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress

import cv2
import numpy as np

from detrt.core.background import in_background
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.video.capture import ffmpeg, opencv
from detrt.video.capture.job import DEFAULT_RATE, ERROR_MARK, HEADER, REQUEST, Job, Shot
from detrt.video.capture.memory import FrameBuffer, anonymous_file
from detrt.video.capture.settings import Thinner

SECONDS_TO_LEAVE = 1.0  # to release the camera politely


def _numbered(job: Job) -> Generator[tuple[int, Shot], None, None]:
    thinner = Thinner(job.settings.fps)
    with closing((opencv if job.reader in ("gstreamer", "v4l2") else ffmpeg).shots(job)) as shots:
        for index, shot in enumerate(shot for shot in shots if thinner.keeps(shot.captured)):
            if shot.pixels:
                yield index, shot


def _copy(image: Image, target: Image) -> None:
    """The frame's one copy, which also drops the padding of rows and of BGRx pixels."""
    if image.shape[2] == 4:
        cv2.cvtColor(image, cv2.COLOR_BGRA2BGR, dst=target)
    else:
        np.copyto(target, image)


class _Sender:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._buffers: dict[int, Image] = {}

    def answer(self, request: bytes, image: Image, index: int, captured: float, rate: float) -> None:
        number, anew = REQUEST.unpack(request)
        height, width = image.shape[:2]
        shape = height, width, 3
        descriptors = []
        shared = not anew and self._buffers[number].shape == shape
        if not shared and (descriptor := anonymous_file(3 * width * height)) is not None:
            self._buffers[number] = FrameBuffer(descriptor, shape).lend()
            descriptors.append(descriptor)
            shared = True
        target = self._buffers[number] if shared else np.empty(shape, np.uint8)
        _copy(image, target)
        socket.send_fds(self._channel, [HEADER.pack(width, height, index, captured, rate, shared)], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        if not shared:
            self._channel.sendall(target.data)


def _send_frames(job: Job, channel: socket.socket) -> None:
    sender = _Sender(channel)
    with closing(in_background(_numbered(job), drop=True)) as newest:
        while (request := channel.recv(REQUEST.size, socket.MSG_WAITALL)) and (taken := next(newest, None)):
            index, shot = taken
            assert shot.pixels
            rate = shot.rate if 0 < shot.rate <= 1000 else DEFAULT_RATE
            rate = min(rate, job.settings.fps or rate)
            sender.answer(request, job.settings.adjust(shot.pixels()), index, shot.captured, rate)


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes it, or dies
    time.sleep(SECONDS_TO_LEAVE)
    os._exit(0)


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        with suppress(ConnectionError):
            channel.sendall(b"!")  # the imports are done, so the deadline may start
            _send_frames(job, channel)
    except DetrtError as error:
        print(f"\n{ERROR_MARK}{error}", flush=True)
    os._exit(0)
