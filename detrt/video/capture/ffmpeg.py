"""Network streams, through PyAV."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from detrt.core.background import in_background
from detrt.core.detections import MAX_FRAME_PIXELS
from detrt.core.errors import DetrtError
from detrt.video.capture.display import Display, main_stream
from detrt.video.capture.interlacing import deinterlaced
from detrt.video.capture.job import NOTICE_MARK, Job, Shot

_MAX_LAG = 1.0  # seconds that a packet may wait for the decoder
_MAX_PACKETS = 512
_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # a lost UDP packet smears the picture until the next key frame
    "allowed_media_types": "video",
    "fpsprobesize": "0",
    "analyzeduration": "500000",
}


def open_input(address: str, **options: Any) -> Any:
    import av

    if hasattr(av.container.Container, "metadata_errors"):  # older releases fail on a title that is not UTF-8
        options["metadata_errors"] = "replace"
    return av.open(address, **options)


def decode_in_time(packets: Iterable[tuple[float, Any]]) -> Generator[tuple[float, Any], None, None]:
    """Frames from packets, each with its time of arrival.

    A decoder that is slower than the camera would lag without end, so it skips to a fresh key frame.
    Each skipped frame is a None.
    """
    from av import InvalidDataError

    skipping = False
    for arrived, packet in packets:
        skipping = time.monotonic() - arrived > _MAX_LAG or (skipping and not packet.is_keyframe)
        with suppress(InvalidDataError):  # one damaged packet is no reason to hang up
            for frame in [None] if skipping else packet.decode():
                yield arrived, frame


def shots(job: Job) -> Generator[Shot, None, None]:
    import av
    from av.codec.hwaccel import HWAccel

    try:
        hwaccel = HWAccel("cuda", allow_software_fallback=False) if job.reader == "nvdec" else None
        with open_input(job.address, options=_OPTIONS, hwaccel=hwaccel) as container:
            if not container.streams.video:
                raise DetrtError("It sends no video. Check the stream's path.")
            if job.address.startswith("http") and (container.duration or 0) > av.time_base / 10:
                raise DetrtError("It is a file, not a live stream. Download it first, so that no frame is lost.")
            stream = main_stream(container)
            if (count := len(container.streams.video)) > 1:
                print(
                    f"\n{NOTICE_MARK}It sends {count} video streams; all but stream {stream.index} are left out.",
                    flush=True,
                )
            display = Display(stream)
            stream.codec_context.thread_type = "SLICE"  # each frame thread would hold back one frame
            stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
            rate = float(stream.average_rate or stream.guessed_rate or 0)
            stamped = ((time.monotonic(), packet) for packet in container.demux(stream))
            with closing(in_background(stamped, depth=_MAX_PACKETS)) as packets:
                tagged = (((at, frame and display.follow(frame)), frame) for at, frame in decode_in_time(packets))
                for (arrived, look), frame in deinterlaced(tagged):
                    yield Shot(arrived, rate, frame and partial(display.show, frame, look))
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
