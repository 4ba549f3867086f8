"""V4L2 cameras and GStreamer pipelines, through OpenCV."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Generator
from functools import partial
from typing import Any

import cv2

from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.video.capture.job import CaptureJob, RawFrame

_VIDIOC_REQBUFS = 0xC0145608
_NO_BUFFERS = struct.pack("5I", 0, 1, 1, 0, 0)  # count 0, video capture, memory-mapped


class NoVideoError(DetrtError):
    """A V4L2 device of another kind."""


def require_camera(path: str) -> None:
    """OpenCV only says that it failed. A request for no buffers changes nothing, and the driver says why not."""
    try:
        device = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        try:
            fcntl.ioctl(device, _VIDIOC_REQBUFS, _NO_BUFFERS)
        finally:
            os.close(device)
    except FileNotFoundError as error:
        raise DetrtError(f"{path} does not exist. Plug the camera in, or find it: v4l2-ctl --list-devices") from error
    except PermissionError as error:
        raise DetrtError(
            f"You have no permission to use {path}. Run sudo usermod -aG video $USER, and log in again."
        ) from error
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise DetrtError(f"{path} is busy. Stop the program that uses it; fuser -v {path} names it.") from error
        raise NoVideoError(
            f"{path} does not capture video ({error.strerror}). Find the camera: v4l2-ctl --list-devices"
        ) from error


def _open_camera(job: CaptureJob) -> Any:
    require_camera(job.address)
    camera = cv2.VideoCapture(job.address, cv2.CAP_V4L2)
    if job.settings.resolution or job.settings.fps:  # USB 2 carries large or fast modes only as JPEG
        camera.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    if job.settings.resolution:
        camera.set(cv2.CAP_PROP_FRAME_WIDTH, job.settings.resolution[0])
        camera.set(cv2.CAP_PROP_FRAME_HEIGHT, job.settings.resolution[1])
    if job.settings.fps:
        camera.set(cv2.CAP_PROP_FPS, job.settings.fps)
    return camera


def _open_pipeline(job: CaptureJob) -> Any:
    if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        raise DetrtError(
            f"OpenCV {cv2.__version__} in {cv2.__file__} was built without GStreamer, as pip's wheels are. "
            "Run pip uninstall opencv-python, and use JetPack's or the system's (python3-opencv) from a "
            "virtual environment made with --system-site-packages."
        )
    return cv2.VideoCapture(job.address, cv2.CAP_GSTREAMER)


def _in_colour(image: Image) -> Image:
    if image.ndim == 2:
        raise DetrtError("Its frames are not BGR. End the pipeline with: videoconvert ! video/x-raw,format=BGR")
    return image


def raw_frames(job: CaptureJob) -> Generator[RawFrame, None, None]:
    capture = _open_camera(job) if job.reader == "v4l2" else _open_pipeline(job)
    try:
        rate = capture.get(cv2.CAP_PROP_FPS)
        while capture.grab():
            captured = time.monotonic()
            delivered, image = capture.retrieve()
            if delivered:
                yield RawFrame(captured, rate, partial(_in_colour, image))
    finally:
        capture.release()
