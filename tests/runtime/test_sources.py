import struct

import pytest

from detrt.errors import DetrtError
from detrt.runtime.sources import Source
from tests.cli.conftest import write_video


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
