"""Checks the data packets of an ASF file (.wmv), since FFmpeg steps over a broken one without a word.

They all have one size, and each holds payloads: whole frames, or parts of one.
"""

import io
import uuid
from pathlib import Path

_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_PACKET_SIZE_OFFSET = 92  # in the file properties
_HEADER_SIZE_OFFSET = 16  # in the file
_LONGEST_HEADER = 1 << 24  # that is searched; it may hold cover art
_DATA_HEADER_SIZE = 50


class _FieldReader(io.BytesIO):
    """Reads little-endian fields in turn. Raises EOFError beyond the end."""

    def number(self, size: int) -> int:
        data = self.read(size)
        if len(data) < size:
            raise EOFError
        return int.from_bytes(data, "little")

    def sized_by(self, flags: int, shift: int) -> int:
        """A field whose size two bits of `flags` give."""
        return self.number((0, 1, 2, 4)[(flags >> shift) & 3])

    def skip(self, size: int) -> None:
        if len(self.read(size)) < size:
            raise EOFError


def _is_well_formed(packet: bytes) -> bool:
    """Whether each of its payloads names a stream and lies within it."""
    fields = _FieldReader(packet)
    try:
        length_flags = fields.number(1)
        if length_flags & 0x80:  # error correction data comes first
            fields.skip(length_flags & 0x0F)
            length_flags = fields.number(1)
        property_flags = fields.number(1)
        if property_flags >> 6 != 1:  # a stream's number always takes one byte
            return False
        fields.sized_by(length_flags, 5)  # the packet's length
        fields.sized_by(length_flags, 1)  # its sequence
        fields.sized_by(length_flags, 3)  # its padding's length
        fields.skip(6)  # its send time and duration
        has_several_payloads = length_flags & 1
        payload_flags = fields.number(1) if has_several_payloads else 1  # a lone payload states no length
        for _ in range(payload_flags & 0x3F):
            stream_number = fields.number(1) & 0x7F
            if not stream_number:
                return False
            fields.sized_by(property_flags, 4)  # the frame's number
            fields.sized_by(property_flags, 2)  # the payload's offset in it
            fields.skip(fields.sized_by(property_flags, 0))  # replicated data
            fields.skip(fields.sized_by(payload_flags, 6))  # the payload
    except EOFError:
        return False
    return True


def has_broken_packet(path: str, start: int, end: int) -> bool:
    """Among the data packets that hold the file's positions from `start` to `end`."""
    with Path(path).open("rb") as file:
        file.seek(_HEADER_SIZE_OFFSET)
        header_size = int.from_bytes(file.read(8), "little")
        header = file.read(min(header_size, _LONGEST_HEADER))
        properties = header.find(_FILE_PROPERTIES)
        size_field = properties + _PACKET_SIZE_OFFSET
        packet_size = int.from_bytes(header[size_field : size_field + 4], "little")
        if properties < 0 or not packet_size:
            return False
        first_packet = header_size + _DATA_HEADER_SIZE
        start -= (start - first_packet) % packet_size
        file.seek(max(start, 0))
        return not all(_is_well_formed(file.read(packet_size)) for _ in range(start, end + 1, packet_size))
