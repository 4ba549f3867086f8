"""The pipelines that detrt writes, and what GStreamer's complaints mean."""

import os
import re
from fractions import Fraction

from detrt.video.capture.settings import SourceSettings

_SINK = "appsink drop=true max-buffers=1"
_BGR = "videoconvert ! video/x-raw,format=BGR"
_SQUARE_PIXELS = "videoscale ! video/x-raw,pixel-aspect-ratio=1/1"  # does nothing to most streams
_FROM_NVMM = "nvvidconv ! video/x-raw,format=BGRx"  # the converter has no three-byte format


def argus(sensor: int, settings: SourceSettings) -> str:
    """A CSI camera on a Jetson."""
    width, height = settings.resolution or (1920, 1080)
    rate = Fraction(settings.fps or 30).limit_denominator(1001)
    caps = f"video/x-raw(memory:NVMM),width={width},height={height},framerate={rate.numerator}/{rate.denominator}"
    return f"nvarguscamerasrc sensor-id={sensor} ! {caps} ! {_FROM_NVMM} ! {_SINK} sync=false"


def jetson_rtsp(url: str) -> str:
    """H.264 or H.265 on the Jetson's decoder."""
    location = re.sub(r'(["\\])', r"\\\1", url)
    source = f'rtspsrc location="{location}" protocols=tcp latency=0 ! application/x-rtp,media=video'
    return f"{source} ! parsebin ! nvv4l2decoder ! {_FROM_NVMM} ! {_SQUARE_PIXELS} ! {_SINK} sync=false"


def is_headless(pipeline: str) -> bool:
    """Whether it needs no display: it starts at one of the Jetson's sources, and has no branch."""
    return bool(re.search(r"\b(nvarguscamerasrc|nvv4l2decoder)\b", pipeline)) and not re.search(r"\btee\b", pipeline)


def headless_environment() -> dict[str, str]:
    """NVIDIA's elements need no display, but fail on one that is not the Jetson's own, as under ssh -X."""
    return {name: value for name, value in os.environ.items() if name != "DISPLAY"}


def completed(pipeline: str) -> str:
    """A user's pipeline, with the conversion to BGR added, and the sink too if it has none."""
    head, _, last = pipeline.rpartition("!")
    has_sink = last.split()[:1] == ["appsink"]
    return f"{head}! {_BGR} !{last}" if has_sink else f"{pipeline} ! {_BGR} ! {_SINK}"


def explain(output: str) -> str | None:
    """The cause of a failure, from what OpenCV and GStreamer printed."""
    if missing := re.search(r'no element "(.*?)"', output):
        cure = "Check its spelling with gst-inspect-1.0, and install the gstreamer1.0-plugins package that has it"
        if missing[1].startswith("nv"):
            cure = "It exists only on a Jetson: sudo apt install nvidia-l4t-gstreamer"
        return f"GStreamer has no element {missing[1]}. {cure}."
    if "No cameras available" in output or "Invalid camera device" in output:
        return "Argus finds no such camera. Check the ribbon cable, and enable the sensor with jetson-io.py."
    if "Failed to create CaptureSession" in output:
        return "The camera is busy. Stop the program that uses it, or run: sudo systemctl restart nvargus-daemon"
    if complaint := re.search(r"(?:Error opening bin|reported): (.+)", output):
        return f"GStreamer says: {complaint[1].rstrip('. ')}. Try the pipeline with gst-launch-1.0."
    return None
