"""Starts a capture process, and receives its frames against a deadline."""

import logging
import os
import pickle
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from detrt.core.bootstrap import python_command
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.video.capture import gstreamer
from detrt.video.capture.job import ERROR_MARK, HEADER, NOTICE_MARK, REQUEST, SECONDS_TO_EXIT, CaptureJob, FrameHeader
from detrt.video.capture.memory import BufferPool, FrameBuffer
from detrt.video.capture.passwords import hidden

log = logging.getLogger(__name__)

_SECONDS_TO_START = 60
_POLL_SECONDS = 0.1  # how soon a wait notices `stop`
_KEPT_OUTPUT = 1 << 17
# OpenCV gives causes only as warnings, and we match GStreamer's English.
_ENVIRONMENT = {"OPENCV_LOG_LEVEL": "WARNING", "LANGUAGE": "en", "OPENBLAS_NUM_THREADS": "1"}


class CapturedFrame(NamedTuple):
    image: Image
    number: int  # within its connection
    captured: float  # on the monotonic clock
    rate: float


def command() -> list[str]:
    """The job goes through stdin and not here, where `ps` would show its password."""
    return python_command("from detrt.video.capture.worker import main; main()")


def _environment(job: CaptureJob) -> dict[str, str]:
    headless = job.reader == "gstreamer" and gstreamer.is_headless(job.address)
    return (gstreamer.headless_environment() if headless else dict(os.environ)) | _ENVIRONMENT


class _CaptureProcess:
    def __init__(self, job: CaptureJob, stop: threading.Event) -> None:
        self._job = job
        self._stop = stop
        self._output = b""  # the end of what it printed
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [*command(), str(theirs.fileno())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=_environment(job),
                start_new_session=True,  # Ctrl-C is for us
            )
        assert self._child.stdin and self._child.stdout
        self._stdin = self._child.stdin
        self._stdout = self._child.stdout
        os.set_blocking(self._stdout.fileno(), False)
        self._channel.settimeout(_POLL_SECONDS)
        self._pool = BufferPool()
        with suppress(BrokenPipeError):  # `receive` will find it dead
            self._stdin.write(pickle.dumps(job))

    def receive(self, count: int, seconds: float) -> tuple[bytearray, list[int]]:
        """`count` bytes, and the descriptors that came with them.

        Raises TimeoutError, or EOFError if the process ends or we are told to stop.
        """
        deadline = time.monotonic() + seconds
        message = bytearray()
        descriptors: list[int] = []
        while len(message) < count:
            self._gather_output()
            if self._stop.is_set():
                raise EOFError
            try:
                part, attached, flags, _ = socket.recv_fds(self._channel, count - len(message), 1)
            except TimeoutError:
                if time.monotonic() < deadline:
                    continue
                raise TimeoutError(f"No frame came for {seconds:g} s. Check the camera and its connection.") from None
            if flags & socket.MSG_CTRUNC:
                raise EOFError("This process has too many open files. Raise the limit with ulimit -n.")
            if not part:
                raise EOFError
            message += part
            descriptors += attached
        return message, descriptors

    def next_frame(self, seconds: float) -> CapturedFrame:
        number, anew = self._pool.choose()
        try:
            self._channel.sendall(REQUEST.pack(number, anew))
            message, descriptors = self.receive(HEADER.size, seconds)
        except ConnectionError:
            raise EOFError from None
        header = FrameHeader(*HEADER.unpack(message))
        shape = header.height, header.width, 3
        for descriptor in descriptors:
            try:
                self._pool.replace(number, FrameBuffer(descriptor, shape))
            finally:
                os.close(descriptor)
        if header.shared:
            image = self._pool.lend(number)
        else:
            pixels, _ = self.receive(3 * header.width * header.height, seconds)
            image = np.frombuffer(pixels, np.uint8).reshape(shape)
        return CapturedFrame(image, header.number, header.captured, header.rate)

    def _gather_output(self) -> None:
        if printed := self._stdout.read(1 << 16):
            self._output = (self._output + printed)[-_KEPT_OUTPUT:]

    def notices(self) -> list[str]:
        self._gather_output()
        return re.findall(f"^{NOTICE_MARK}(.*)", self._output.decode(errors="replace"), re.MULTILINE)

    def close(self) -> None:
        if self._stdout.closed:
            return
        self._pool.close()
        self._channel.close()
        self._stdin.close()
        try:
            self._child.wait(SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._child.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver; subprocess reaps it later
                self._child.wait(SECONDS_TO_EXIT)
        self._gather_output()
        self._stdout.close()

    def cause(self, seen: str) -> str:
        """Why the closed process failed: in its own words if it left any, else `seen`."""
        output = self._output.decode(errors="replace")
        if len(self._output) == _KEPT_OUTPUT:  # a cut line may start inside a password
            output = output.partition("\n")[2]
        output = hidden(output, self._job.address).strip()
        if output:
            log.debug("The capture process printed:\n%s", output)
        if ERROR_MARK in output:
            return output.rpartition(ERROR_MARK)[2].partition("\n")[0]
        if cause := gstreamer.explain(output) or seen:
            return cause
        if status := self._child.returncode:
            how = signal.strsignal(-status) if status < 0 else output.rpartition("\n")[2]
            return f"Its capture process died ({how}). Run detrt -v for details."
        return "It sends no more frames. Check the camera and its connection."


def capture(job: CaptureJob, stop: threading.Event) -> Generator[CapturedFrame, None, None]:
    """The frames of one connection. Ends when `stop` is set, and else only with a DetrtError."""
    process = _CaptureProcess(job, stop)
    try:
        process.receive(1, _SECONDS_TO_START)  # its imports are done
        first = process.next_frame(2 * job.settings.timeout)  # it has to connect too
        for notice in process.notices():
            log.warning("%s: %s", job.name, notice)
        yield first
        del first  # or its buffer would be held for good
        period = 1 / job.settings.fps if job.settings.fps else 0
        while True:
            yield process.next_frame(job.settings.timeout + period)
    except (EOFError, TimeoutError) as error:
        process.close()
        if not stop.is_set():
            raise DetrtError(process.cause(str(error))) from None
    finally:
        process.close()
