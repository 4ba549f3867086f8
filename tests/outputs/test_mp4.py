"""The MP4 that detrt writes, by each encoder."""

import os
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest

from detrt.core.errors import DetrtError
from detrt.outputs import encoders, mp4
from detrt.outputs.mp4 import Mp4, defragment, working_hardware
from detrt.runtime.pipeline import Result
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Frame, Source
from detrt.video.status import Status
from tests.doubles.bindings import require
from tests.doubles.timed_backend import scattered
from tests.support.cameras import SYSTEM_PYTHON, has_gstreamer
from tests.support.clips import CHART, assert_looks_like, read

NOTHING = scattered((160, 120), 0, np.random.default_rng(0))
WIDE = np.tile(CHART, (1, 14, 1))  # a player would take it for BT.709
UNEVEN = [0, 0.1, 0.2, 1.5, 1.6, 7, 7.1]


def record(path, moments=UNEVEN, image=WIDE, hardware=True):
    """Gives the name of the hardware encoder that wrote it."""
    source = Source.parse("0", SourceSettings(hardware=hardware))
    with path.open("wb") as file:
        video = Mp4(file.write)
        for index, moment in enumerate(moments):
            frame = Frame(image, "0", index, moment, 10)
            video.write(Result(frame, NOTHING, NOTHING, Status("0", False), 10, 0.05), source)
        video.finish()
    return video.hardware


def assert_plays(path, moments=UNEVEN, image=WIDE):
    """As it was recorded, and once it is finished."""
    for _ in range(2):
        frames = read(path)
        assert [frame.time for frame in frames] == pytest.approx(moments)
        assert_looks_like(frames[-1].image, image)
        with av.open(path) as container:
            assert container.metadata["comment"] == "detrt"
            assert container.duration / av.time_base == pytest.approx(moments[-1] + 0.1)
        defragment(path)


@pytest.fixture(autouse=True)
def no_hardware(monkeypatch):
    monkeypatch.setattr(encoders, "is_jetson", lambda: False)
    monkeypatch.setattr(encoders, "has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(mp4, "_unreliable", set())


def test_x264_keeps_times_and_colours_and_says_that_detrt_wrote_it(tmp_path):
    assert record(tmp_path / "a.mp4") == working_hardware() == ""
    assert_plays(tmp_path / "a.mp4")


def test_a_pause_too_long_for_the_format_becomes_an_hour(tmp_path):
    record(tmp_path / "a.mp4", [0, 0.1, 90_000, 90_000.1])
    assert_plays(tmp_path / "a.mp4", [0, 0.1, 3600.1, 3600.2])


@pytest.fixture
def nvenc(monkeypatch):
    """An encoder stands in for NVENC."""
    monkeypatch.setattr(encoders, "has_nvidia_gpu", lambda: True)
    return lambda **changes: monkeypatch.setattr(encoders, "NVENC", replace(encoders.X264, **changes))


def test_nvenc_is_used_unless_it_is_switched_off(tmp_path, nvenc):
    nvenc(options=encoders.X264.options | {"preset": "ultrafast"})
    for hardware in True, False:
        assert bool(record(tmp_path / "a.mp4", hardware=hardware)) == hardware
        assert_plays(tmp_path / "a.mp4")
        with av.open(tmp_path / "a.mp4") as container:
            assert ("Baseline" in container.streams.video[0].profile) == hardware


@pytest.mark.parametrize("changes", [{"name": "absent"}, {"options": {"preset": "refused"}}])
def test_x264_takes_over_from_an_nvenc_that_does_not_open(tmp_path, nvenc, changes):
    nvenc(**changes)
    assert record(tmp_path / "a.mp4") == ""
    assert_plays(tmp_path / "a.mp4")


def test_the_real_nvenc_works_or_gives_way_and_knows_our_options(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "has_nvidia_gpu", lambda: True)
    record(tmp_path / "a.mp4")
    assert_plays(tmp_path / "a.mp4")
    if encoders.NVENC.name in av.codecs_available and hasattr(av.CodecContext, "supported_options"):
        options = av.CodecContext.create(encoders.NVENC.name, "w").supported_options
        known = {
            option.name: {choice.name for choice in option.choices} for option in options.generic + options.private
        }
        for name, value in [*encoders.NVENC.options.items(), *encoders.NVENC.live_options.items()]:
            assert name in known
            assert value.isdecimal() or value in known[name]


@pytest.fixture
def jetson(monkeypatch, tmp_path):
    """A shell command stands in for gst-launch-1.0."""
    monkeypatch.setattr(encoders, "is_jetson", lambda: True)
    monkeypatch.setattr(encoders, "_JETSON_DEVICES", [tmp_path])
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(command):
        (script := tmp_path / "gst-launch-1.0").write_text(f"#!/bin/sh\nexec {command}\n")
        script.chmod(0o755)

    return install


@pytest.fixture
def working_jetson(jetson, monkeypatch):
    require(has_gstreamer(), "needs the system's GStreamer")
    monkeypatch.setattr(encoders, "_JETSON_SECONDS", 60)
    jetson(f'{SYSTEM_PYTHON} -I {Path(__file__).parents[1] / "doubles/gst_launch.py"} "$@"')


def test_a_jetson_encodes_through_gstreamer(tmp_path, working_jetson):
    moments = UNEVEN + [8 + index / 10 for index in range(30)]
    assert record(tmp_path / "a.mp4", moments) == "nvv4l2h264enc"
    assert_plays(tmp_path / "a.mp4", moments)
    with av.open(tmp_path / "a.mp4") as container:
        assert [index for index, packet in enumerate(container.demux()) if packet.is_keyframe] == [0, 30]


def test_after_a_failure_within_a_file_the_next_is_encoded_by_x264(tmp_path, working_jetson):
    video = Mp4(lambda data: None)
    video.add(WIDE, Frame(WIDE, "0", 0, 0), live=True, hardware=True)
    video._encoder._child.kill()
    with pytest.raises(DetrtError, match=r"nvv4l2h264enc failed .* --no-hardware"):
        video.add(WIDE, Frame(WIDE, "0", 1, 1), live=True, hardware=True)
    video.finish()
    assert record(tmp_path / "a.mp4") == ""


@pytest.mark.parametrize("command", ["false", "sleep 60"])
def test_x264_takes_over_from_a_jetsons_encoder_that_fails_or_hangs(tmp_path, jetson, monkeypatch, command):
    monkeypatch.setattr(encoders, "_JETSON_SECONDS", 0.1)
    jetson(command)
    assert record(tmp_path / "a.mp4") == ""
    assert_plays(tmp_path / "a.mp4")


def test_an_orin_nano_is_not_asked(tmp_path, jetson, monkeypatch):
    monkeypatch.setattr(encoders, "_JETSON_DEVICES", [tmp_path / "absent"])
    jetson(f"touch {tmp_path / 'asked'}")
    assert record(tmp_path / "a.mp4") == ""
    assert not (tmp_path / "asked").exists()
