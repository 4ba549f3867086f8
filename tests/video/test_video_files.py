"""A video's frames are what a player shows, when it shows them."""

import itertools
import re
import struct
import threading
import time
from contextlib import closing, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import cv2
import numpy as np
import pytest

from detrt.core.errors import DetrtError
from detrt.video.decoding.display import Display
from detrt.video.feeds import Feeds
from detrt.video.sources import Source
from detrt.video.sources.losses import DamagedError
from detrt.video.sources.video import video_seconds
from tests.support.clips import (
    CHART,
    add_stream,
    assert_looks_like,
    encode,
    moving,
    read,
    read_until_error,
    write,
    ycbcr,
)


def times(path, **settings):
    return [frame.time for frame in read(path, **settings)]


def tenths(values):
    return pytest.approx([value / 10 for value in values], abs=2e-3)


@pytest.mark.parametrize(("swapped", "across", "down"), list(itertools.product([False, True], [1, -1], [1, -1])))
def test_every_display_matrix_with_narrow_pixels(tmp_path, swapped, across, down):
    path = write(tmp_path / "a.mp4", moving(1, CHART[:, ::2]), sample_aspect_ratio=Fraction(2))
    (a, b), (c, d) = ((0, down), (across, 0)) if swapped else ((across, 0), (0, down))
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(data)
    y, x = np.mgrid[: CHART.shape[0], : CHART.shape[1]]
    shown_x, shown_y = a * x + c * y, b * x + d * y
    expected = np.zeros((np.ptp(shown_y) + 1, np.ptp(shown_x) + 1, 3))
    expected[shown_y - shown_y.min(), shown_x - shown_x.min()] = CHART
    assert_looks_like(read(path)[0].image, expected)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "h264"])
@pytest.mark.parametrize(("stored", "aspect"), [(CHART[:, ::2], Fraction(2)), (CHART[::2], Fraction(1, 2))])
def test_pixels_are_made_square(tmp_path, suffix, stored, aspect):
    path = write(tmp_path / f"a.{suffix}", moving(3, stored), sample_aspect_ratio=aspect)
    assert_looks_like(read(path)[0].image, CHART)


def test_size_and_pixel_aspect_may_change_on_the_way(tmp_path):
    parts = [
        write(tmp_path / "a.ts", moving(12)),
        write(tmp_path / "b.ts", moving(12, CHART[:, ::2]), sample_aspect_ratio=Fraction(2)),
        write(tmp_path / "c.ts", moving(12, CHART[:32])),
    ]
    (path := tmp_path / "all.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = read(path)
    assert [frame.image.shape[:2] for frame in frames] == [(64, 96)] * 24 + [(32, 96)] * 12
    assert [frame.time for frame in frames] == tenths(range(36))


def test_the_containers_crop_is_applied(tmp_path):
    if not hasattr(av.VideoCodecContext, "coded_side_data"):
        pytest.skip("this PyAV does not give a container's crop")
    path = write(tmp_path / "a.mov", moving(1, np.pad(CHART, ((0, 0), (32, 0), (0, 0)))))
    data = bytearray(path.read_bytes())
    clean_aperture = struct.pack(">I4s8i", 40, b"clap", 96, 1, 64, 1, 16, 1, 0, 1)
    moov = data.index(b"moov")
    for box in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        at = data.index(box, moov) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(clean_aperture))
    at = data.index(b"avcC", moov) - 4
    path.write_bytes(data[:at] + clean_aperture + data[at:])
    assert_looks_like(read(path)[0].image, CHART)


@pytest.mark.parametrize(("matrix", "full_range", "bits"), list(itertools.product([1, 5, 9], [False, True], [8, 10])))
def test_the_stated_matrix_and_range_are_used(tmp_path, matrix, full_range, bits):
    frames = [ycbcr(CHART / 255, matrix, full_range, bits)]
    path = write(tmp_path / "a.mkv", frames, colorspace=matrix, color_range=1 + full_range)
    assert_looks_like(read(path)[0].image, CHART)


@pytest.mark.parametrize(("repeats", "matrix"), [(1, 5), (14, 1)])
def test_an_unstated_matrix_goes_by_the_size(tmp_path, repeats, matrix):
    chart = np.tile(CHART, (1, repeats, 1))
    assert_looks_like(read(write(tmp_path / "a.mp4", [ycbcr(chart / 255, matrix)]))[0].image, chart)


@pytest.mark.parametrize("full_range", [False, True])
def test_nv12_gives_the_same_pixels_as_planes(tmp_path, full_range):
    planar = ycbcr(CHART / 255, 1, full_range)
    nv12 = planar.reformat(format="nv12")  # as from NVDEC, which leaves the colours for the stream to state
    with av.open(write(tmp_path / "a.mp4", [planar], colorspace=1, color_range=1 + full_range)) as container:
        display = Display(container.streams.video[0])
        image = display.show(nv12, display.follow(nv12))
        np.testing.assert_array_equal(image, display.show(planar, display.follow(planar)))
    assert_looks_like(image, CHART)


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def hlg(nits):
    luminance = nits @ (0.0593, 0.6780, 0.2627) / 1000
    scene = nits / 1000 * luminance[..., None] ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize(("transfer", "curve"), [(16, pq), (18, hlg), (14, lambda nits: (nits / 203) ** (1 / 2.4))])
def test_hdr_and_wide_colour_look_like_the_original(tmp_path, transfer, curve):
    to_bt2020 = np.flip([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    signal = curve(203 * (CHART / 255) ** 2.4 @ to_bt2020.T)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    assert_looks_like(read(write(tmp_path / "a.mp4", [ycbcr(signal, 9, bits=10)], **tags))[0].image, CHART, 8)


def test_interlaced_video_has_no_combs_and_loses_no_frame(tmp_path):
    pictures = np.zeros((6, 64, 256, 3))
    for index, field in itertools.product(range(6), range(2)):
        pictures[index, field::2, : 20 * (2 * index + field + 1)] = 1  # an edge that moves between the fields
    path = write(tmp_path / "a.ts", list(map(ycbcr, pictures)), options={"x264-params": "tff=1"})
    frames = read(path)
    assert [frame.time for frame in frames] == tenths(range(6))
    for frame in frames[1:-1]:
        assert cv2.absdiff(frame.image[8:56:2], frame.image[9:57:2]).mean() < 4  # 20 with the combs
        assert frame.image[8:56, 40 * frame.index + 10].min() > 200


def test_a_live_stream_is_shown_like_a_file(tmp_path, caplog):
    frames = [ycbcr(CHART[:, ::2] / 255, 1, True) for _ in range(5)]
    settings = {"sample_aspect_ratio": Fraction(2), "colorspace": 1, "color_range": 2}
    with av.open(tmp_path / "a.ts", "w") as container:
        preview = add_stream(container, moving(1, CHART[:16, :16])[0])
        full = add_stream(container, frames[0], options={"x264-params": "tff=1"}, **settings)
        encode(container, preview, moving(5, CHART[:16, :16]))
        encode(container, full, frames)

    class Endless(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError):
                while True:
                    self.wfile.write((tmp_path / "a.ts").read_bytes())
                    time.sleep(0.05)

    with HTTPServer(("127.0.0.1", 0), Endless) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with closing(Source.parse(f"http://127.0.0.1:{server.server_port}/a").frames()) as live:
            assert_looks_like(next(live).image, CHART)
    assert "It sends 2 video streams; all but stream 1 are left out." in caplog.text


@pytest.mark.parametrize("second_start", [0, 15, 36_000], ids=["reset", "overlap", "forwards"])
def test_time_runs_on_across_a_clocks_jump(tmp_path, second_start):
    first = write(tmp_path / "a.ts", moving(20), range(10, 30))
    second = write(tmp_path / "b.ts", moving(20), range(10 + second_start, 30 + second_start))
    (path := tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert times(path) == tenths(range(40))
    assert len(read(path, fps=5)) == 20


@pytest.mark.parametrize(
    ("suffix", "codec", "last"),
    [("avi", "mpeg4", 60), ("ts", "libx264", 60), ("mkv", "libx264", 900), ("wmv", "wmv2", 900)],
)
def test_pauses_are_kept(tmp_path, suffix, codec, last):
    moments = [0, 1, 2, 3, 8, 13, last]
    assert times(write(tmp_path / f"a.{suffix}", moving(7), moments, codec=codec)) == tenths(moments)


@pytest.mark.parametrize(("suffix", "codec"), [("h264", "libx264"), ("hevc", "libx265")])
def test_a_bare_bitstream_has_its_own_rate(tmp_path, suffix, codec):
    frames = read(write(tmp_path / f"a.{suffix}", moving(12), codec=codec))
    assert [frame.time for frame in frames] == tenths(range(12))
    assert frames[0].rate == 10


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv"])
def test_b_frames_copied_with_their_decoding_times(tmp_path, suffix):
    path = tmp_path / f"copy.{suffix}"
    with av.open(write(tmp_path / "a.h264", moving(30))) as bare, av.open(path, "w") as copy:
        stream = copy.add_stream_from_template(bare.streams.video[0], opaque=True)
        for index, packet in enumerate(packet for packet in bare.demux() if packet.size):
            packet.stream = stream
            packet.time_base = Fraction(1, 10)
            packet.pts = packet.dts = index
            packet.duration = 1
            copy.mux(packet)
    moments = times(path)
    assert min(np.diff(moments)) > 0
    assert moments == pytest.approx(np.arange(30) / 10, abs=0.21)
    assert moments[10:-3] == tenths(range(10, 27))


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_cover_art_is_passed_over_and_a_second_camera_is_named(tmp_path, caplog, suffix):
    clips = [moving(1, np.tile(CHART, (2, 2, 1))), moving(5), moving(5, CHART[::-1])]
    with av.open(path := tmp_path / f"a.{suffix}", "w") as container:
        streams = [add_stream(container, clip[0]) for clip in clips]
        for stream, clip in zip(streams, clips, strict=True):
            encode(container, stream, clip)
    frames = read(path)
    assert len(frames) == 5
    assert_looks_like(frames[0].image, CHART)
    assert (
        f"{path} has 3 video streams. Reading stream 1, and leaving out stream 0 (a still picture), stream 2"
        in caplog.text
    )


def with_packet_zeroed(path, number):
    with av.open(path) as container:
        packet = [packet for packet in container.demux() if packet.size][number]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    (damaged := path.with_stem(f"damaged{number}")).write_bytes(data)
    return damaged


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_a_damaged_packet_costs_its_own_frame_wherever_it_is(tmp_path, monkeypatch, threads):
    def choose_stream(container, clip):
        container.streams.video[0].codec_context.thread_count = threads
        return container.streams.video[0]

    monkeypatch.setattr("detrt.video.sources.video._choose_stream", choose_stream)
    path = write(tmp_path / "a.mp4", moving(14))
    for number in range(1, 14):
        frames, error = read_until_error(damaged := with_packet_zeroed(path, number))
        assert len(frames) == 13, number
        assert isinstance(error, DamagedError)
        assert str(damaged) in str(error) and ": 1 frame(s) are left out" in str(error)


def test_a_damaged_file_fails_the_run_but_its_outputs_are_whole(tmp_path):
    damaged = with_packet_zeroed(write(tmp_path / "a.mp4", moving(14)), 5)
    with Feeds([Source.parse(str(damaged))]) as feeds:
        assert sum(map(len, iter(feeds.take, None))) == 13
    assert not feeds.failures
    with pytest.raises(DetrtError, match="is damaged"):
        feeds.raise_failures()


def test_a_recording_that_starts_between_key_frames_says_so(tmp_path, caplog):
    data = write(tmp_path / "a.h264", moving(20), options={"g": "10", "bf": "0", "sc_threshold": "0"}).read_bytes()
    (path := tmp_path / "late.h264").write_bytes(data[data.index(b"\0\0\0\1\x41") :])
    assert len(read(path)) == 10
    assert f"{path} starts between key frames, so its first 9 frame(s) cannot be decoded" in caplog.text


OPEN_GOP = "open-gop=1:keyint=10:min-keyint=10:bframes=3:b-adapt=0:scenecut=0"


def cut_at_packet(path, number):
    with av.open(path) as container:
        position = list(container.demux())[number].pos
    (late := path.with_stem("late")).write_bytes(path.read_bytes()[position:])
    return late


def transport_stream(path, codec, parameters, count=60):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, {f"{codec.removeprefix('lib')}-params": parameters})
        stream.codec_context.height, stream.codec_context.width = CHART.shape[:2]
        encode(container, stream, moving(count))
    return path


@pytest.mark.parametrize(
    ("codec", "parameters"),
    [("libx264", "intra-refresh=1:keyint=10:bframes=0"), ("libx264", OPEN_GOP), ("libx265", OPEN_GOP)],
)
def test_every_frame_that_a_late_start_costs_is_counted(tmp_path, caplog, codec, parameters):
    whole = transport_stream(tmp_path / "a.ts", codec, parameters)
    assert len(read(whole)) == 60
    assert not caplog.text
    lost = 60 - 13 - len(read(cut_at_packet(whole, 13)))
    assert lost > 0
    (warning,) = caplog.messages
    assert f"its first {lost} frame(s) cannot be decoded" in warning


def test_frames_that_the_decoder_drops_later_on_are_counted(tmp_path, caplog):
    whole = transport_stream(tmp_path / "a.hevc", "libx265", OPEN_GOP)
    late = cut_at_packet(whole, 13)  # with no display times, those after its first key frame are missed at the start
    lost = 60 - 13 - len(read(late))
    assert sum(map(int, re.findall(r"(\d+) frame\(s\)", caplog.text))) == lost


@pytest.mark.parametrize("parameters", ["intra-refresh=1:keyint=10:bframes=0", OPEN_GOP])
def test_a_start_at_a_key_frame_that_needs_earlier_ones_is_no_damage(tmp_path, caplog, parameters):
    whole = transport_stream(tmp_path / "a.ts", "libx264", parameters)
    with av.open(whole) as container:
        second_key_frame = [number for number, packet in enumerate(container.demux()) if packet.is_keyframe][1]
    late = cut_at_packet(whole, second_key_frame)
    lost = 60 - second_key_frame - len(read(late))
    assert caplog.messages == [
        f"{late} starts in the middle of a stream, so its first {lost} frame(s) cannot be decoded, and are left out."
    ]


def test_a_recording_that_starts_within_a_frame_is_not_called_damaged(tmp_path, caplog):
    whole = transport_stream(tmp_path / "a.h264", "libx264", f"{OPEN_GOP}:slices=4:ref=1")
    with av.open(whole) as container:
        packets = list(container.demux())[1:25]
    for packet in packets:
        (late := tmp_path / f"{packet.pos}.h264").write_bytes(whole.read_bytes()[packet.pos + packet.size // 2 :])
        assert len(read(late)) >= 30
    assert "damaged" not in caplog.text


def mp4(path, frames, flags="", b_frames="2"):
    with av.open(path, "w", options={"movflags": flags} if flags else {}) as container:
        encode(container, add_stream(container, frames[0], options={"g": "10", "bf": b_frames}), frames)
    return path


def joined(path, parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


FRAGMENTED = "frag_keyframe+empty_moov+default_base_moof"


@pytest.mark.parametrize("flags", ["", "faststart", "frag_keyframe", "frag_keyframe+empty_moov", FRAGMENTED])
def test_joined_mp4s_lose_no_frame(tmp_path, caplog, flags):
    parts = [
        mp4(tmp_path / "a.mp4", moving(25), flags),
        mp4(tmp_path / "b.mp4", moving(12, CHART[::-1]), flags, b_frames="0"),
        mp4(tmp_path / "c.mp4", moving(13, CHART[:32]), flags),
    ]
    frames = read(path := joined(tmp_path / "all, a:b.mp4", parts))
    assert [frame.time for frame in frames] == tenths(range(50))
    assert [frame.index for frame in frames] == list(range(50))
    for frame, original in zip(frames, itertools.chain(*map(read, parts)), strict=True):
        np.testing.assert_array_equal(frame.image, original.image)
    assert len(read(path, fps=5)) == 25
    assert video_seconds(str(path)) == pytest.approx(5, abs=0.5)
    assert not caplog.text


@pytest.mark.parametrize("b_frames", ["0", "2"])
def test_fragments_whose_clock_goes_back_lose_no_frame(tmp_path, caplog, b_frames):
    once = read(path := mp4(tmp_path / "a.mp4", moving(25), FRAGMENTED, b_frames))
    data = path.read_bytes()
    path.write_bytes(data + data[data.index(b"moof") - 4 :])
    twice = read(path)
    assert [frame.time for frame in twice] == tenths(range(50))
    np.testing.assert_array_equal([frame.image for frame in twice], [frame.image for frame in once] * 2)
    assert not caplog.text


def test_a_damaged_clip_is_named_and_costs_no_later_one(tmp_path):
    whole = mp4(tmp_path / "a.mp4", moving(14))
    damaged = with_packet_zeroed(whole, 5)
    frames, error = read_until_error(path := joined(tmp_path / "all.mp4", [whole, damaged, damaged, whole]))
    assert len(frames) == 54
    assert isinstance(error, DamagedError)
    assert str(error).startswith(f"Clip 2 of {path} is damaged")
    assert str(error).endswith("1 more of its clips cannot be read in full.")


def test_what_an_edit_list_hides_at_the_start_stays_hidden(tmp_path, caplog):
    path = write(tmp_path / "a.mp4", moving(20), range(-5, 15))
    assert times(path) == tenths(range(15))
    assert not caplog.text


def test_an_avi_cut_short_is_named(tmp_path):
    path = write(tmp_path / "a.avi", moving(60, np.tile(CHART, (3, 3, 1))), codec="mpeg4", gop_size=1)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DetrtError, match=r"a\.avi is truncated: it ends [23]\.\d s early"):
        read(path)


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_frames_that_the_demuxer_steps_over_are_counted(tmp_path, suffix):
    if suffix == "avi" and not hasattr(av.VideoStream, "index_entries"):
        pytest.skip("this PyAV does not give an AVI's index")
    noise = np.random.default_rng(0).random((30, 64, 96, 3))
    options = {"cluster_size_limit": "1"} if suffix == "mkv" else {}
    with av.open(path := tmp_path / f"a.{suffix}", "w", options=options) as container:
        frames = list(map(ycbcr, noise))
        encode(container, add_stream(container, frames[0], "mpeg4", gop_size=1), frames)
    assert len(read(path)) == 30
    with av.open(path) as container:
        packets = list(container.demux())
    data = bytearray(path.read_bytes())
    lost = slice(packets[9].pos + packets[9].size + 4, packets[12].pos)
    data[lost] = bytes(len(data[lost]))
    path.write_bytes(data)
    frames, error = read_until_error(path)
    assert len(frames) == 27
    assert ": 3 frame(s) are left out" in str(error)


@pytest.mark.parametrize("noise", [0, 1], ids=["several frames in a packet", "several packets in a frame"])
@pytest.mark.parametrize("place", [0.3, 0.5, 0.7])
def test_a_hole_in_a_wmv_is_counted(tmp_path, noise, place):
    pictures = np.random.default_rng(0).random((60, 64, 96, 3))
    frames = list(map(ycbcr, pictures)) if noise else moving(300)
    path = write(tmp_path / "a.wmv", frames, codec="wmv2", bit_rate=2_000_000)
    data = bytearray(path.read_bytes())
    start = round(place * len(data))
    data[start : start + 4096] = bytes(4096)
    path.write_bytes(data)
    kept, error = read_until_error(path)
    assert isinstance(error, DamagedError)
    assert f": {len(frames) - len(kept)} frame(s) are left out" in str(error)
