"""Opens a file or a URL with FFmpeg, and picks its video stream."""

from collections.abc import Container
from typing import Any

# FFmpeg's flags for a stream's disposition.
_DEFAULT_STREAM = 0x1
_COVER_STREAM = 0x400 | 0x800 | 0x100000  # an attached picture, chapter thumbnails or a still image


def open_input(address: str, **options: Any) -> Any:
    import av

    if hasattr(av.container.Container, "metadata_errors"):  # older releases fail on a title that is not UTF-8
        options["metadata_errors"] = "replace"
    return av.open(address, **options)


def is_cover(stream: Any) -> bool:
    return bool(stream.disposition.value & _COVER_STREAM)


def main_stream(container: Any, stills: Container[int] = ()) -> Any:
    """The video stream that a player would pick. `stills` has the indices of those known to be one picture."""

    def rank(stream: Any) -> tuple[bool, bool, int]:
        codec = stream.codec_context
        moves = codec is not None and not is_cover(stream) and stream.index not in stills
        is_default = bool(stream.disposition.value & _DEFAULT_STREAM)
        pixels = codec.width * codec.height if codec else 0
        return moves, is_default, pixels

    return max(container.streams.video, key=rank)
