import struct

import numpy as np
import pytest

from detrt.core.errors import DetrtError
from detrt.video.capture.process import CapturedFrame
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Source, find_sources
from tests.support.commands import write_video


def times(path):
    return [frame.time for frame in Source.parse(str(path)).frames()]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_frames_come_in_order_whatever_the_container(tmp_path, suffix):
    assert times(write_video(tmp_path / f"a.{suffix}", 9, b_frames=2)) == pytest.approx([i / 10 for i in range(9)])


def test_an_mp4_trimmed_by_its_edit_list_is_whole(tmp_path):
    path = write_video(tmp_path / "a.mp4", 30)
    data = bytearray(path.read_bytes())
    for box, offset in (b"elst", 12), (b"mvhd", 20), (b"tkhd", 24):  # each holds the duration, in milliseconds
        struct.pack_into(">I", data, data.index(box) + offset, 1000)
    path.write_bytes(data)
    assert len(times(path)) == 10


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_file_cut_short_is_named(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", 30)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DetrtError, match=r"is (truncated|damaged)"):
        times(path)


def first_image(path, **settings):
    return next(Source.parse(str(path), SourceSettings().updated(**settings)).frames()).image


def test_a_phones_video_is_turned_upright(tmp_path):
    path = write_video(tmp_path / "a.mp4", 1)
    plain, data = first_image(path), bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)  # a quarter turn clockwise
    path.write_bytes(data)
    np.testing.assert_array_equal(first_image(path), np.rot90(plain, -1))


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2)
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(times(path)) == 2


def test_resolution_rate_and_flip(tmp_path):
    path = write_video(tmp_path / "a.mkv", 10)
    plain = first_image(path)
    for flip, expected in {
        "horizontal": plain[:, ::-1],
        "vertical": plain[::-1],
        **{90 * turns: np.rot90(plain, -turns) for turns in (1, 2, 3)},
    }.items():
        np.testing.assert_array_equal(first_image(path, flip=flip), expected)
    assert [first_image(path, resolution=size).shape[:2] for size in ("120x120", (999, 999))] == [(80, 120), (160, 240)]
    assert [frame.index for frame in Source.parse(str(path), SourceSettings(fps=4)).frames()] == [0, 3, 5, 8]


def found(*names, **settings):
    return find_sources(map(str, names), SourceSettings(**settings))


def test_folders_and_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a [1]/deep").mkdir(parents=True)
    for name in "10.JPG", "9.mov", ".hidden.jpg", "notes.txt", "deep/10.png":
        (tmp_path / "a [1]" / name).touch()
    assert [(source.name, source.kind) for source in found("a [1]")] == [
        ("a [1]/9.mov", "video"),
        ("a [1]/10.JPG", "image"),
    ]
    assert [source.slug for source in found("**/1*")] == ["10", "10-2"]
    with pytest.raises(DetrtError, match="no images or videos in"):
        found("*.jpg")


def test_a_table_that_is_named_after_its_url_shows_no_password(tmp_path):
    (tmp_path / "a.toml").write_text("['rtsp://admin:hunter2@cam/1']\nsource = 'rtsp://admin:hunter2@cam/1'")
    (source,) = find_sources([str(tmp_path / "a.toml")], SourceSettings())
    assert "hunter2" not in source.name + source.slug


def test_a_toml_file_as_notepad_saves_it(tmp_path):
    (tmp_path / "clip.mp4").touch()
    text = "['玄関 door']\nsource = 'rtsp://me:p@ss@127.0.0.1/1'\nflip = 180\n"
    text += "[usb]\nsource = 0\nresolution = [640, 480]\nfps = 5\n"
    (tmp_path / "a.TOML").write_text(f"{text}[old]\nsource = 'clip.mp4'", "utf-8-sig", newline="\r\n")
    assert [(s.name, s.slug, s.address, s.settings) for s in found(tmp_path / "a.TOML", fps=9)] == [
        ("玄関 door", "玄関_door", "rtsp://me:p%40ss@127.0.0.1/1", SourceSettings(fps=9, flip="180")),
        ("usb", "usb", "/dev/video0", SourceSettings(resolution=(640, 480), fps=5)),
        ("old", "old", str(tmp_path / "clip.mp4"), SourceSettings(fps=9)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]\nsource = rtsp://me:secret@127.0.0.1", "not valid TOML.*line 2"),
        ("a = 'rtsp://me:secret@127.0.0.1'", r"\[a\]: It names no source"),
        ("[a]\nsource = 'rtsp:/me:secret@127.0.0.1'", "no URL or pipeline"),
        ("[a]\nsource = 'me:secret@127.0.0.1/video'", "no URL or pipeline"),
        ("[a]\nsource = 'ftp://me:secret@127.0.0.1'", "Cannot read ftp://127.0.0.1"),
        ("[a]\nsource = 0\npassword = 'secret'", "no setting 'password'"),
        ("[a]\nsource = 0\nfps = 0", "above 0"),
        ("[a]\nsource = 0\nresolution = '720p'", "such as 1280x720"),
        ("", "lists no source"),
    ],
)
def test_a_wrong_toml_file_is_explained_without_its_password(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(DetrtError, match=message) as raised:
        found(tmp_path / "a.toml")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "admin:Hunter22@127.0.0.1/cam?channel=1",
        "rtsp//admin:Hunter22@127.0.0.1/cam?channel=1",
        "rtspsrc location=rtsp://admin:Hunter22@127.0.0.1/cam?channel=1",
        "rtsp://admin:Hunter22127.0.0.1/cam",
    ],
)
def test_a_mistyped_address_is_not_echoed(text):
    with pytest.raises(DetrtError) as raised:
        find_sources([text], SourceSettings())
    assert "Hunter" not in str(raised.value)


def test_an_at_sign_in_the_query_is_no_login():
    source = Source.parse(url := "http://127.0.0.1/v?user=a&pwd=Hun@ter22")
    assert (source.name, source.address) == ("http://127.0.0.1/v", url)


def test_the_hardware_decoder_is_not_blamed_for_an_outage(monkeypatch):
    def capture(job, stop):
        readers.append(job.reader)
        if len(readers) == 1:
            raise DetrtError("It is down.")
        yield CapturedFrame(np.zeros((2, 2, 3), np.uint8), 0, 0.0, 30.0)

    readers = []
    monkeypatch.setattr("detrt.video.sources.source.capture", capture)
    monkeypatch.setattr("detrt.video.sources.source.has_nvidia_gpu", lambda: True)
    assert len(list(Source.parse("rtsp://127.0.0.1/v").frames())) == 1
    assert readers == ["nvdec", "ffmpeg", "nvdec"]
