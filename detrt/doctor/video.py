"""What reads and writes video: OpenCV, GStreamer, the cameras and the encoder."""

import errno
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from detrt.core.errors import DetrtError
from detrt.cuda.machine import is_jetson
from detrt.doctor.findings import Finding

_PIP = f"{sys.executable} -m pip"
_JETPACKS_OWN = (
    f"Use JetPack's: sudo apt install nvidia-opencv; {_PIP} uninstall opencv-python opencv-python-headless; "
    "and make the virtual environment with --system-site-packages."
)
_ELEMENTS = {  # those of detrt's own pipelines, by package
    "nvidia-l4t-gstreamer": ("nvarguscamerasrc", "nvv4l2decoder", "nvvidconv"),
    "gstreamer1.0-plugins-base": ("videoscale",),
    "gstreamer1.0-plugins-good": ("rtspsrc",),
    "gstreamer1.0-plugins-bad": ("h264parse", "h265parse"),
}


def _cure_for_opencv(error: Exception) -> str:
    if "numpy" in str(error).lower():
        return f'It was built for another numpy. Run: {_PIP} install "numpy<2"'
    if re.search(r"lib(GL|glib|gthread|xcb)", str(error)):
        return "Run: sudo apt install libgl1 libglib2.0-0"
    return _JETPACKS_OWN if is_jetson() else f"Run: {_PIP} install --force-reinstall --no-deps opencv-python"


def opencv() -> Iterator[Finding]:
    try:
        import cv2
    except Exception as error:  # a mismatched binary fails in many ways
        yield Finding("OpenCV", f"does not load ({error})", "problem", _cure_for_opencv(error))
        return
    yield Finding("OpenCV", f"{cv2.__version__} in {Path(cv2.__file__).parent}")
    yield _gstreamer_in(cv2)
    yield _v4l2_in(cv2)
    yield _windows_in(cv2)
    if is_jetson():
        yield from _elements()
    yield from cameras()


def _cure_for_build() -> str:
    return _JETPACKS_OWN if is_jetson() else f"Replace this build: {_PIP} install --force-reinstall opencv-python"


def _gstreamer_in(cv2: ModuleType) -> Finding:
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        return Finding("OpenCV: GStreamer", "yes")
    if is_jetson():
        text = "no, so neither csi:// nor the hardware decoder works"
        return Finding("OpenCV: GStreamer", text, "problem", _JETPACKS_OWN)
    cure = "Only pipelines need it. The system's python3-opencv has it, and pip's does not."
    return Finding("OpenCV: GStreamer", "no", "note", cure)


def _v4l2_in(cv2: ModuleType) -> Finding:
    if cv2.videoio_registry.hasBackend(cv2.CAP_V4L2):
        return Finding("OpenCV: V4L2", "yes")
    return Finding("OpenCV: V4L2", "no, so USB cameras do not work", "note", _cure_for_build())


def _windows_in(cv2: ModuleType) -> Finding:
    toolkit = re.search(r"GUI: +(\S+)", cv2.getBuildInformation())
    if toolkit and toolkit[1] != "NONE":
        return Finding("OpenCV: windows", toolkit[1])
    return Finding("OpenCV: windows", "no, so use --web in place of --show", "note", _cure_for_build())


def _elements() -> Iterator[Finding]:
    inspect = shutil.which("gst-inspect-1.0")
    if not inspect:
        yield Finding("GStreamer", "cannot be examined", "note", "Run: sudo apt install gstreamer1.0-tools")
        return
    for package, names in _ELEMENTS.items():
        missing = [name for name in names if subprocess.call([inspect, "--exists", name], timeout=60) != 0]
        if missing:
            yield Finding("GStreamer", f"lacks {', '.join(missing)}", "problem", f"Run: sudo apt install {package}")
        else:
            yield Finding("GStreamer", f"has {', '.join(names)}")


def cameras(root: Path = Path("/")) -> Iterator[Finding]:
    """The attached cameras. None is started, so a program that is using one is not disturbed."""
    from detrt.video.capture.opencv import NoVideoError, require_camera

    found = []
    sensors = 0
    for node in sorted(root.glob("sys/class/video4linux/video*"), key=lambda node: (len(node.name), node.name)):
        name = (node / "name").read_text(errors="replace").strip()
        device = root / "dev" / node.name
        source = node.name.removeprefix("video")
        if name.startswith("vi-output"):  # the Jetson's capture unit
            source = f"csi://{sensors}"
            sensors += 1
        try:
            require_camera(str(device))
            found.append(Finding("Camera", f"{name}: give {source} as the source"))
        except NoVideoError:  # most USB cameras have a second node, for metadata
            continue
        except DetrtError as error:
            busy = isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.EBUSY
            found.append(Finding("Camera", name, "note" if busy else "problem", str(error)))
    cure = "Plug one in; enable a CSI sensor with jetson-io.py." if is_jetson() else "Plug one in."
    yield from found or [Finding("Camera", "none is attached", "note", f"{cure} Files and network cameras need none.")]


def encoder() -> Iterator[Finding]:
    try:
        import av

        codec = av.CodecContext.create("libx264", "w")
        codec.width = codec.height = 64
        codec.pix_fmt = "yuv420p"
        codec.open()
    except Exception as error:  # missing, broken, or built against an FFmpeg with no x264
        cure = f"Run: {_PIP} install --force-reinstall --only-binary av av"
        yield Finding("Encoder", f"H.264 does not work ({error}), so .mp4 cannot be written", "problem", cure)
    else:
        hardware = _hardware_encoder()
        how = f"{hardware}, or else libx264" if hardware else "libx264 on the CPU"
        yield Finding("Encoder", f"H.264 by {how}, through PyAV {av.__version__}")


def _hardware_encoder() -> str:
    try:
        from detrt.outputs.mp4 import working_hardware
    except Exception:  # OpenCV or numpy does not load, which has a finding of its own
        return ""
    return working_hardware()
