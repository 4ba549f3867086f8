"""Fragmented MP4s that were joined end to end. Where their clock goes back, FFmpeg marks packets to be discarded."""

import math
import struct
from pathlib import Path
from typing import Any

_BOX_HEADER = struct.Struct(">I4sQ")  # size and type; then the real size, if the first is 1
_SMALLEST_BOX = 8


def first_fragment(path: str) -> float:
    """Its position in the file, or infinity. An edit list marks only packets that lie before it."""
    position = 0
    with Path(path).open("rb") as file:
        while len(header := file.read(_BOX_HEADER.size)) == _BOX_HEADER.size:
            size, box_type, large_size = _BOX_HEADER.unpack(header)
            if box_type == b"moof":
                return position
            if size == 1:
                size = large_size
            position += size
            if size < _SMALLEST_BOX or position > Path(path).stat().st_size:
                break
            file.seek(position)
    return math.inf


def unmarked(packet: Any) -> Any:
    """A copy that is not to be discarded. PyAV cannot clear the mark."""
    import av

    copy = av.Packet(packet.size)  # with the padding that decoders need
    copy.update(packet)
    for name in "stream", "time_base", "pts", "dts", "duration", "is_keyframe", "is_corrupt":
        setattr(copy, name, getattr(packet, name))
    return copy
