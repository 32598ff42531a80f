"""A record is its length, the length's checksum, the payload, and the payload's checksum."""

import os
import struct
from collections.abc import Iterator

from crc32c import crc32c

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size

_CHUNK_BYTES = 1 << 20


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header_for(length: int) -> bytes:
    return HEADER.pack(length, mask(crc32c(length.to_bytes(8, "little"))))


def starts_with_header(data: bytes) -> bool:
    return data[: HEADER.size] == header_for(int.from_bytes(data[:8], "little"))


def walk(handle: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Each record's offset, length and stored checksum, up to the end or the first break."""
    offset = 0
    header = os.pread(handle, HEADER.size, 0)
    while len(header) == HEADER.size:
        length, length_checksum = HEADER.unpack(header)
        end = offset + length + OVERHEAD
        if end > size:
            return
        seam = os.pread(handle, OVERHEAD, end - FOOTER.size)
        if len(seam) < FOOTER.size:
            return
        (checksum,) = FOOTER.unpack_from(seam)
        # A payload that checks out vouches for its length, so the records after it are not lost.
        if (
            mask(crc32c(header[:8])) != length_checksum
            and _checksum_at(handle, offset + HEADER.size, length) != checksum
        ):
            return
        yield offset, length, checksum
        offset, header = end, seam[FOOTER.size :]


def _checksum_at(handle: int, start: int, length: int) -> int:
    crc = 0
    for done in range(0, length, _CHUNK_BYTES):
        crc = crc32c(os.pread(handle, min(_CHUNK_BYTES, length - done), start + done), crc)
    return mask(crc)
