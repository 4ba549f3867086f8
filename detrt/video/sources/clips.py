"""The clips in a video file. There is one, unless MP4s were joined end to end.

Each MP4 has its own header, and counts positions from its own start. FFmpeg would heed only the first header.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from detrt.video.decoding.containers import open_input

_BOX_HEADER = struct.Struct(">I4sQ")  # size and type; then the real size, if the first is 1
_SMALLEST_BOX = 8


def _boxes(path: str, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """The position and type of each of an MP4's outermost boxes."""
    file_size = Path(path).stat().st_size
    position = start
    with Path(path).open("rb", buffering=0) as file:
        while position + _BOX_HEADER.size <= file_size:
            file.seek(position)
            size, box_type, large_size = _BOX_HEADER.unpack(file.read(_BOX_HEADER.size))
            yield position, box_type
            if size == 1:
                size = large_size
            if size < _SMALLEST_BOX:
                return
            position += size


@dataclass(frozen=True)
class Clip:
    """A stretch of a file that FFmpeg can read as a file of its own."""

    path: str
    name: str  # for messages
    start: int = 0  # in bytes
    end: int = 0  # 0 is the file's end

    def open(self) -> Any:
        address = f"file:{self.path}"  # "file:", or a colon is a protocol
        if self.start or self.end:
            address = f"subfile,,start,{self.start},end,{self.end},,:{address}"
        return open_input(address)

    def shown(self, packet: Any) -> Any:
        """`packet`, which is now marked to be discarded only if an edit list hides it.

        FFmpeg marks the packets of fragments too, where their clock goes back.
        """
        is_in_fragment = packet.is_discard and (packet.pos or 0) > self._first_fragment
        return _unmarked(packet) if is_in_fragment else packet

    @cached_property
    def _first_fragment(self) -> float:
        """Its position in the clip, or infinity."""
        fragments = (position for position, box_type in _boxes(self.path, self.start) if box_type == b"moof")
        return next(fragments, math.inf) - self.start


def clips_of(path: str) -> list[Clip]:
    starts = _mp4_starts(path)
    if len(starts) < 2:
        return [Clip(path, name=path)]
    ends = [*starts[1:], 0]
    extents = zip(starts, ends, strict=True)
    return [Clip(path, f"Clip {number} of {path}", *extent) for number, extent in enumerate(extents, 1)]


def _mp4_starts(path: str) -> list[int]:
    """An MP4 starts with its file type, and has a header somewhere after that."""
    starts: list[int] = []
    file_type_position: int | None = None
    for position, box_type in _boxes(path):
        if box_type == b"ftyp":
            file_type_position = position
        elif position == 0:  # some other format
            break
        elif box_type == b"moov" and file_type_position is not None:
            starts.append(file_type_position)
            file_type_position = None
    return starts


def _unmarked(packet: Any) -> Any:
    """A copy that is not to be discarded. PyAV cannot clear the mark."""
    import av

    copy = av.Packet(packet.size)  # with the padding that decoders need
    copy.update(packet)
    for name in "stream", "time_base", "pts", "dts", "duration", "is_keyframe", "is_corrupt":
        setattr(copy, name, getattr(packet, name))
    return copy
