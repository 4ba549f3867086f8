"""Running the real command: its input videos, and reading what it wrote."""

import json
import sys
from fractions import Fraction

import av

from tests.support import shapes

COMMAND = [sys.executable, "-m", "detrt"]


def write_video(path, count, size=(240, 160), times=None, b_frames=0):
    with av.open(
        f"file:{path}", "w", options={"movflags": "+faststart"} if path.suffix.lower() == ".mp4" else {}
    ) as container:
        stream = container.add_stream("libx264", 10, {"crf": "12", "bf": str(b_frames), "preset": "ultrafast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *size, "yuv444p"
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(shapes.scene(index, size)[0], format="bgr24")
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def decode(path):
    with av.open(f"file:{path}") as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        return [(frame.time, frame.to_ndarray(format="bgr24")) for frame in container.decode(stream)]
