"""One connection, and what its failure says. Pipelines run on the system's OpenCV, which has GStreamer."""

import errno
import logging
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import detrt
from detrt.core.errors import DetrtError
from detrt.video.capture import ffmpeg, gstreamer, opencv, process
from detrt.video.capture.devices import lasting_name
from detrt.video.capture.passwords import hidden
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Source
from tests.doubles.bindings import require
from tests.support.cameras import PASSWORD, SYSTEM_PYTHON, Camera, dead_port, has_gstreamer
from tests.support.results import PICTURE


@pytest.fixture
def system_opencv(monkeypatch):
    require(has_gstreamer(), "needs the system's OpenCV and GStreamer")
    start = f"import sys; sys.path.append({str(Path(detrt.__file__).parents[1])!r})"
    script = f"{start}; from detrt.video.capture.worker import main; main()"
    monkeypatch.setattr(process, "command", lambda: [SYSTEM_PYTHON, "-I", "-c", script])


@pytest.fixture(scope="module")
def rtsp():
    require(has_gstreamer(), "needs GStreamer's RTSP server")
    with Camera("rtsp", PICTURE, password=PASSWORD) as camera:
        yield camera


def first_image(address, **settings):
    with closing(Source.parse(address, SourceSettings(**settings)).frames()) as frames:
        return next(frames).image


def failure(address, **settings):
    with pytest.raises(DetrtError, match="Cannot open camera") as raised:
        first_image(address, **settings)
    return str(raised.value)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("RTSP://me:hunter2@cam:554/1", "rtsp://cam:554/1"),
        ("rtsp://me:12/hun@ter2#?@cam/1", "rtsp://cam/1"),
        ("http://cam/video.cgi?user=me&pwd=hunter2", "http://cam/video.cgi"),
        ("rtsp://cam/user=me&password=hunter2&channel=1", "rtsp://cam/user=me&password=***&channel=1"),
        ("rtspsrc location=rtsp://me:hunter2@cam/1 ! decodebin", "rtspsrc"),
        ('rtspsrc location=rtsp://cam user-pw="hunter2 too" ! decodebin', "rtspsrc"),
    ],
)
def test_no_password_is_in_a_name_or_a_message(address, name):
    source = Source.parse(address)
    assert source.name == name
    assert "ter2" not in repr(source) + hidden(f"cannot open {source.address} now", source.address)


def test_a_stream_says_why_it_does_not_open(rtsp):
    assert "refused the user name or password" in failure(rtsp.url.replace(PASSWORD, "wrong"))
    assert "no stream at that path" in failure(f"{rtsp.url.removesuffix('video')}other")
    with dead_port() as port:
        url = f"http://127.0.0.1:{port.getsockname()[1]}/video"
        assert "Connection refused" in failure(url)
        port.listen()
        assert "No frame came for 0.2 s" in failure(url, timeout=0.1)


@pytest.mark.parametrize(
    ("call", "number", "message"),
    [
        ("os.open", errno.ENOENT, "does not exist"),
        ("os.open", errno.EACCES, "usermod -aG video"),
        ("fcntl.ioctl", errno.EBUSY, "is busy"),
        ("fcntl.ioctl", errno.EINVAL, "does not capture video"),
    ],
)
def test_a_device_says_why_it_does_not_open(monkeypatch, call, number, message):
    def refuse(*_):
        raise OSError(number, "refused")

    with pytest.raises(DetrtError, match=message), monkeypatch.context() as patch:
        patch.setattr(call, refuse)
        opencv.require_camera("/dev/null")


def test_an_opencv_without_gstreamer_is_named():
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        pytest.skip("this OpenCV has GStreamer")
    assert "built without GStreamer" in failure("csi://0")


@pytest.mark.parametrize("sink", ["", " ! appsink"])
def test_a_pipeline_gives_bgr_with_or_without_its_sink(system_opencv, sink):
    image = first_image(
        f"videotestsrc pattern=red is-live=true ! video/x-raw,format=I420,width=64,height=48{sink}", flip="90"
    )
    np.testing.assert_allclose(image, np.full((64, 48, 3), (0, 0, 255)), atol=4)


def test_a_missing_element_is_named_and_gstreamers_own_output_stays_private(system_opencv, monkeypatch, capfd, caplog):
    monkeypatch.setenv("GST_DEBUG", "GST_PIPELINE:6")  # it then prints the pipeline
    caplog.set_level(logging.DEBUG, "detrt")
    assert "no element decodebim" in failure("rtspsrc location=rtsp://me:hunter2@127.0.0.1:1/ ! decodebim")
    assert "rtsp://me:***@127.0.0.1" in caplog.text
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr())


def with_stand_ins(pipeline):
    for ours, theirs in {
        "nvarguscamerasrc sensor-id=1": "videotestsrc is-live=true pattern=blue",
        "(memory:NVMM)": "",
        "nvv4l2decoder": "avdec_h264",
        "nvvidconv": "videoconvert",
    }.items():
        pipeline = pipeline.replace(ours, theirs)
    return pipeline


def test_the_jetson_pipelines_run_with_software_in_place_of_nvidias_elements(system_opencv, rtsp):
    (csi,) = Source.parse("csi://1", SourceSettings(resolution=(64, 48), fps=29.97)).jobs()
    np.testing.assert_array_equal(first_image(with_stand_ins(csi.address)), np.full((48, 64, 3), (255, 0, 0)))
    decoded = first_image(with_stand_ins(gstreamer.jetson_rtsp(Source.parse(rtsp.url).address)))
    np.testing.assert_allclose(decoded[60, 80], PICTURE[60, 80], atol=6)


@pytest.mark.parametrize(("platform", "reader"), [("is_jetson", "gstreamer"), ("has_nvidia_gpu", "nvdec")])
def test_a_hardware_decoder_that_fails_gives_way_to_the_cpu(monkeypatch, rtsp, caplog, platform, reader):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(f"detrt.video.sources.source.{platform}", lambda: True)
    assert [job.reader for job in Source.parse(rtsp.url).jobs()] == [reader, "ffmpeg"]
    assert [job.reader for job in Source.parse(rtsp.url, SourceSettings(hardware=False)).jobs()] == ["ffmpeg"]
    np.testing.assert_allclose(first_image(rtsp.url)[60, 80], PICTURE[60, 80], atol=6)
    assert "the CPU decodes" in caplog.text


def test_a_decoder_that_falls_behind_skips_to_a_fresh_key_frame():
    def packet(name, late):
        return time.monotonic() + (-5 if late else 500), SimpleNamespace(is_keyframe=name == "I", decode=lambda: [name])

    packets = [packet(name, late=index in (2, 3)) for index, name in enumerate("IPPIPIP")]
    assert [frame for _, frame in ffmpeg.decode_in_time(packets)] == ["I", "P", None, None, None, "I", "P"]


def test_nvidias_elements_never_see_a_forwarded_display(monkeypatch):
    monkeypatch.setenv("DISPLAY", "localhost:10.0")
    jobs = [Source.parse(name).jobs()[0] for name in ("csi://0", "ximagesrc ! queue")]
    assert ["DISPLAY" in process._environment(job) for job in jobs] == [False, True]


def test_a_usb_camera_is_known_by_its_identity_or_beside_its_twin_by_its_socket(tmp_path):
    def link(name, device):
        (path := tmp_path / "v4l" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(f"../../{device}")
        return str(path)

    device = str(tmp_path / "video0")
    assert lasting_name(device) == device
    by_id = link("by-id/usb-Maker_Cam-video-index0", "video0")
    by_socket = link("by-path/pci-0-usb-0:1:1.0-video-index0", "video0")
    assert lasting_name(device) == by_id
    link("by-path/pci-0-usb-0:2:1.0-video-index0", "video2")
    assert lasting_name(device) == by_socket
