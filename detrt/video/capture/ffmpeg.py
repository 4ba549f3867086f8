"""Network streams, through PyAV."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from detrt.core.background import in_background
from detrt.core.detections import MAX_FRAME_PIXELS
from detrt.core.errors import DetrtError
from detrt.video.capture.job import NOTICE_MARK, CaptureJob, RawFrame
from detrt.video.decoding.containers import main_stream, open_input
from detrt.video.decoding.display import Display
from detrt.video.decoding.interlacing import deinterlaced

_MAX_LAG = 1.0  # seconds that a packet may wait for the decoder
_MAX_PACKETS = 512
_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # a lost UDP packet smears the picture until the next key frame
    "allowed_media_types": "video",
    "fpsprobesize": "0",
    "analyzeduration": "500000",
}


def decode_in_time(packets: Iterable[tuple[float, Any]]) -> Generator[tuple[float, Any], None, None]:
    """Frames from packets, each with its time of arrival.

    A decoder that is slower than the camera would lag without end, so it skips to a fresh key frame.
    Each skipped frame is a None.
    """
    from av import InvalidDataError

    skipping = False
    for arrived, packet in packets:
        is_late = time.monotonic() - arrived > _MAX_LAG
        awaits_key_frame = skipping and not packet.is_keyframe
        skipping = is_late or awaits_key_frame
        with suppress(InvalidDataError):  # one damaged packet is no reason to hang up
            for frame in [None] if skipping else packet.decode():
                yield arrived, frame


def _live_stream(container: Any, address: str) -> Any:
    """The container's video stream, set up for the least delay."""
    import av

    count = len(container.streams.video)
    if not count:
        raise DetrtError("It sends no video. Check the stream's path.")
    has_an_end = (container.duration or 0) > av.time_base / 10
    if has_an_end and address.startswith("http"):
        raise DetrtError("It is a file, not a live stream. Download it first, so that no frame is lost.")
    stream = main_stream(container)
    if count > 1:
        notice = f"It sends {count} video streams; all but stream {stream.index} are left out."
        print(f"\n{NOTICE_MARK}{notice}", flush=True)
    stream.codec_context.thread_type = "SLICE"  # each frame thread would hold back one frame
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    return stream


def _decoded(container: Any, stream: Any) -> Generator[RawFrame, None, None]:
    display = Display(stream)
    rate = float(stream.average_rate or stream.guessed_rate or 0)

    def tagged(packets: Iterable[tuple[float, Any]]) -> Generator[tuple[tuple[float, Any], Any], None, None]:
        for arrived, frame in decode_in_time(packets):
            properties = None if frame is None else display.follow(frame)
            yield (arrived, properties), frame

    stamped = ((time.monotonic(), packet) for packet in container.demux(stream))
    with closing(in_background(stamped, depth=_MAX_PACKETS)) as packets:
        for (arrived, properties), frame in deinterlaced(tagged(packets)):
            pixels = None if frame is None else partial(display.show, frame, properties)
            yield RawFrame(arrived, rate, pixels)


def raw_frames(job: CaptureJob) -> Generator[RawFrame, None, None]:
    import av
    from av.codec.hwaccel import HWAccel

    try:
        hwaccel = HWAccel("cuda", allow_software_fallback=False) if job.reader == "nvdec" else None
        with open_input(job.address, options=_OPTIONS, hwaccel=hwaccel) as container:
            yield from _decoded(container, _live_stream(container, job.address))
    except (av.HTTPUnauthorizedError, av.HTTPForbiddenError) as error:
        raise DetrtError("It refused the user name or password. Check both.") from error
    except av.HTTPNotFoundError as error:
        raise DetrtError("The camera has no stream at that path. Look the path up in its manual.") from error
    except av.InvalidDataError as error:
        raise DetrtError("What it sends is not video. Give the address of the stream, not of a page.") from error
    except av.EOFError:
        return
    except av.FFmpegError as error:
        raise DetrtError(f"{error.strerror}. Check the address and port, the camera and the network.") from error
