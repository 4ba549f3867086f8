"""What counts as media, and stills as phones, scanners and editors save them."""

import logging
import struct

import cv2
import numpy as np
import PIL.Image
import pillow_heif
import pytest

from detrt.core.errors import DetrtError
from detrt.core.files import SAMPLE_PHOTO
from detrt.datasets.sampling import sampled
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Source, find_sources, list_images, read_image
from detrt.video.sources.images import upright_size
from detrt.video.sources.losses import DamagedError
from tests.support.clips import CHART, assert_looks_like, moving, read, read_until_error, write

PHOTO = PIL.Image.fromarray(CHART[..., ::-1])
UPSIDE_DOWN = PHOTO.rotate(180)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "detrt")
    pillow_heif.register_heif_opener()


def kinds(*names):
    return {source.name: source.kind for source in find_sources(names, SourceSettings())}


def test_a_folder_holds_what_would_be_read_by_name_and_the_rest_is_counted(tmp_path, caplog):
    (tmp_path / "all/inner").mkdir(parents=True)
    stills = {"a.HEIC": "HEIF", "b.avif": "AVIF", "c.jfif": "JPEG", "d.gif": "GIF", "e": "JPEG", "f.ppm": "PPM"}
    videos = {"g.H264": "h264", "h.m2ts": "mpegts", "i.3gp": "3gp", "j.rec": "matroska"}
    for name, kind in stills.items():
        PHOTO.save(f"all/{name}", kind)
    for name, kind in videos.items():
        write(f"all/{name}", moving(3), container_format=kind)
    PHOTO.save("all/k.gif", save_all=True, append_images=[UPSIDE_DOWN])
    PHOTO.save("all/raw.dng", "TIFF")
    for name in "1.txt", "2.txt", "3.txt", "4.txt", "read.nfo":
        (tmp_path / "all" / name).write_text("words\n" * 500)
    expected = {f"all/{name}": "image" for name in stills} | {f"all/{name}": "video" for name in [*videos, "k.gif"]}
    assert kinds("all") == kinds("all/*") == kinds(*expected) == expected
    assert "Leaving out 7 of what all holds: 1.txt, 2.txt, 3.txt and 1 more; inner/; raw.dng; read.nfo." in caplog.text
    assert [path.name for path in list_images([tmp_path / "all"])] == list(stills)
    for name in expected:
        assert_looks_like(read(name)[0].image, CHART, 8)
    for name, message in ("raw.dng", "raw file"), ("1.txt", "no video|not a video"):
        with pytest.raises(DetrtError, match=message):
            read(f"all/{name}")


def test_sampling_keeps_a_stills_path_and_takes_a_folders_videos(tmp_path, caplog):
    PHOTO.save(still := tmp_path / "a.jfif", "JPEG")
    with sampled([still]) as ((sample,),):
        assert sample.path == still
    PHOTO.save(animated := tmp_path / ".a.gif", save_all=True, append_images=[UPSIDE_DOWN])
    with sampled([animated], stills=True) as ((sample,),):
        assert sample.path == animated
    write(tmp_path / "b.mp4", moving(5, CHART[::-1]))
    (tmp_path / "c.mp4").write_text("no video")
    with sampled([tmp_path]) as (stills, video):
        assert (len(stills), len(video)) == (1, 5)
    assert "c.mp4 is not a video" in caplog.text


@pytest.mark.parametrize("name", ["20240131", "01", "999"])
def test_a_folder_named_by_a_number_is_no_camera(tmp_path, name):
    (tmp_path / "list" / name).mkdir(parents=True)
    PHOTO.save(f"list/{name}/a.png")
    (tmp_path / "list/a.toml").write_text(f"[day]\nsource = '{name}'\n[usb]\nsource = 999")
    assert kinds("list/a.toml") == {f"list/{name}/a.png": "image", "usb": "camera"}
    (tmp_path / "list" / name).rename(name)
    assert kinds(name) == {f"{name}/a.png": "image"}
    assert Source.parse("998").kind == "camera"


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_a_phones_photo_is_whole_and_upright(tmp_path, suffix):
    chart = np.tile(CHART, (3, 3, 1))
    exif = PIL.Image.Exif()
    exif[274] = 6
    path = tmp_path / f"a.{suffix}"
    PIL.Image.fromarray(np.rot90(chart)[..., ::-1]).save(path, exif=exif.tobytes(), tile_size=128, quality=90)
    assert_looks_like(read_image(path), chart)
    assert upright_size(path) == (288, 192)


def icc_profile(gamma):
    """sRGB's primaries, with red's and blue's exchanged."""
    columns = [(0.1431, 0.0606, 0.7141), (0.3851, 0.7169, 0.0971), (0.4361, 0.2225, 0.0139), (0.9642, 1.0, 0.8249)]
    points = [b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * v) for v in xyz)) for xyz in columns]
    curve = b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(256 * gamma))
    tags = dict(zip(b"rXYZ gXYZ bXYZ wtpt rTRC gTRC bTRC".split(), points + [curve] * 3, strict=True))
    table, body = struct.pack(">I", len(tags)), b""
    start = 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data
    header = struct.pack(">I4xI12s12x4s28x12s48x", start + len(body), 2 << 24, b"mntrRGB XYZ ", b"acsp", points[3][8:])
    return header + table + body


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
def test_an_icc_profile_is_applied_and_a_broken_one_ignored(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    PIL.Image.fromarray(CHART).save(path, icc_profile=icc_profile(2.2), quality=95 if suffix != "tif" else None)
    assert_looks_like(read_image(path), CHART, 8)
    PHOTO.save(path, icc_profile=b"not a profile")
    assert_looks_like(read_image(path), CHART, 8)


@pytest.mark.parametrize("suffix", ["gif", "webp", "apng", "avif"])
def test_an_animation_is_a_video(suffix):
    PHOTO.save(f"a.{suffix}", save_all=True, append_images=[UPSIDE_DOWN, PHOTO], duration=[200, 500, 100])
    frames = read(f"a.{suffix}")
    assert [frame.time for frame in frames] == pytest.approx([0, 0.2, 0.7])
    assert_looks_like(frames[1].image, CHART[::-1, ::-1], 8)


@pytest.mark.parametrize("suffix", ["tif", "png", "heic"])
def test_further_pages_are_named_and_counted(tmp_path, caplog, suffix):
    PHOTO.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[UPSIDE_DOWN, PHOTO])
    (frame,) = read(path)
    assert_looks_like(frame.image, CHART, 8)
    assert f"{path} has 3 pages or frames. One is used, and 2 left out." in caplog.text


def test_a_jpeg_with_a_hole_is_read_and_named_but_padding_is_no_damage(tmp_path, caplog, capfd):
    data = cv2.imencode(".jpg", read_image(SAMPLE_PHOTO))[1].tobytes()
    (holed := tmp_path / "holed.jpg").write_bytes(data[:20_000] + data[30_000:])
    frames, error = read_until_error(holed)
    assert isinstance(error, DamagedError) and str(holed) in str(error)
    np.testing.assert_array_equal(frames[0].image, read_image(holed))
    assert f"{holed} is damaged" in caplog.text
    (padded := tmp_path / "padded.jpg").write_bytes(data[:-2] + bytes(20) + data[-2:])
    np.testing.assert_array_equal(read(padded)[0].image, cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))
    assert not capfd.readouterr().err
