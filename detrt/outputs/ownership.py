"""Tells the files that detrt wrote from all others, by their content, so that copies and moves do not matter."""

import re
import struct
import zlib
from pathlib import Path

from detrt.core.errors import DetrtError
from detrt.outputs.mp4 import TAGS

_MARK = b"Drawn by detrt"
_BYTES_READ = 1 << 14
_MARK_WITHIN = 128  # bytes from the start of a JPEG or PNG
_PNG_HEADER = 33  # the signature and IHDR, in bytes

# How detrt lays out each of its text formats. Another program's COCO results have the same keys, but not these lines.
_OPENINGS = {
    ".jsonl": re.compile(rb'\{"source": ".*", "frame": \d+, "time": .*"width": \d+, "height": \d+, "detections": \['),
    ".json": re.compile(rb'\[\]\n\Z|\[\n\{"image_id": .+, "category_id": -?\d+, "bbox": \[.+\], "score": [^,]+\},?\n'),
}
_MOT_LINE = re.compile(rb"\d+,\d+(,-?\d+\.\d\d){4},[01]\.\d{5},-1,-1,-1\n")
_MOT_LABELS = "gt.txt"


def marked(image: bytes) -> bytes:
    """An encoded image with detrt's mark: a comment in a JPEG or PNG, and after the end of any other."""
    if image.startswith(b"\xff\xd8\xff\xe0"):
        end = 4 + int.from_bytes(image[4:6], "big")  # of the JFIF segment, which must come first
        comment = b"\xff\xfe" + struct.pack(">H", 2 + len(_MARK)) + _MARK
        return image[:end] + comment + image[end:]
    if image.startswith(b"\x89PNG"):
        text = b"Comment\0" + _MARK
        chunk = struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text))
        return image[:_PNG_HEADER] + chunk + image[_PNG_HEADER:]
    return image + _MARK


def require_replaceable(path: Path, cure: str) -> None:
    if path.name.lower() == _MOT_LABELS and path.is_file() and path.stat().st_size:  # they may be mended results
        raise DetrtError(f"{path} exists, and by its name holds labels. {cure}")
    if path.exists() and not _is_ours(path):
        raise DetrtError(f"{path} exists, and detrt did not write it. {cure}")


def _is_ours(path: Path) -> bool:
    """An empty file counts, since it has nothing to lose."""
    if not path.is_file():
        return False
    size = path.stat().st_size
    if not size:
        return True
    if path.suffix.lower() == ".mp4":
        return _has_our_tags(path)
    if path.suffix.lower() == ".txt":
        return _has_only_our_lines(path)
    with path.open("rb") as file:
        head = file.read(_BYTES_READ)
        file.seek(max(size - len(_MARK), 0))
        tail = file.read()
    if opening := _OPENINGS.get(path.suffix.lower()):
        return bool(opening.match(head))
    return _MARK in head[:_MARK_WITHIN] or tail == _MARK


def _has_only_our_lines(path: Path) -> bool:
    """Labels and other trackers' results have the same columns, but not the same decimals."""
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(_BYTES_READ), b"")
        return all(map(_MOT_LINE.fullmatch, lines))


def _has_our_tags(path: Path) -> bool:
    import av

    try:
        with av.open(f"file:{path}", format="mp4") as video:
            return TAGS.items() <= video.metadata.items()
    except (av.FFmpegError, UnicodeError):
        return False
