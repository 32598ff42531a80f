"""Mending a JPEG without decoding it, and telling a truncated one from an unterminated one."""

import re
import struct
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import simplejpeg

from feedline_loader.images.jpeg_orientation import exif_stating, read_orientation
from feedline_loader.images.reasons import check_pixels, truncated
from feedline_protocol.errors import SampleError

SIGNATURE = b"\xff\xd8\xff"

_START, _END = b"\xff\xd8", b"\xff\xd9"
_DHT, _EOI, _SOS, _APP0, _APP1, _APP14 = 0xC4, 0xD9, 0xDA, 0xE0, 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {_DHT, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_PROGRESSIVE_FRAME = 0xC2
# Stuffed zeros, fill bytes and the markers that have no length start no segment.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_NVJPEG_LUMA_SAMPLINGS = b"\x11\x21\x22\x12\x41\x42"


class Mended(NamedTuple):
    data: bytes
    size: tuple[int, int] | None
    """Height and width as decoded, or None if the decoding must be left to Pillow."""


class _Segment(NamedTuple):
    marker: int
    body: bytes
    start: int = 0
    end: int = 0

    def encoded(self) -> bytes:
        return struct.pack(">BBH", 0xFF, self.marker, len(self.body) + 2) + self.body


def mend(data: bytes, *, exif: bool, max_pixels: int) -> Mended:
    """The file with an end marker, no stray bytes in its header, and a clear orientation."""
    header = _header(data)
    frame = _frame(header)
    height, width = struct.unpack_from(">HH", frame.body, 1)
    check_pixels(height, width, max_pixels)

    app1_bodies = [segment.body for segment in header if segment.marker == _APP1]
    orientation, is_clear = read_orientation(app1_bodies) if exif else (1, True)
    is_ordinary = _is_ordinary(header, frame)
    has_stray_bytes = header[-1].end != len(_START) + sum(len(s.body) + 4 for s in header)
    scans = header[-1].start

    if not data.endswith(_END, header[-1].end):
        data = _terminated(data, header, frame)
    if has_stray_bytes or not is_clear or not is_ordinary:
        kept = [segment for segment in header[:-1] if _shapes_pixels(segment)]
        kept.insert(0, _Segment(_APP1, exif_stating(orientation)))
        data = b"".join([_START, *map(_Segment.encoded, kept), memoryview(data)[scans:]])
    size = (width, height) if orientation >= 5 else (height, width)
    return Mended(data, size if is_ordinary else None)


def _segments(data: bytes, position: int) -> Iterator[_Segment]:
    """Whole segments up to the end marker, passing over coded data and stray bytes."""
    while found := _MARKER.search(data, position):
        start, marker = found.start(), found[0][1]
        if marker == _EOI:
            yield _Segment(marker, b"", start, found.end())
            return
        position = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4], "big"))
        if position > len(data):
            return
        yield _Segment(marker, data[start + 4 : position], start, position)


def _header(data: bytes) -> list[_Segment]:
    """The segments up to and including the one that opens the first scan."""
    header = []
    for segment in _segments(data, len(_START)):
        header.append(segment)
        if segment.marker == _SOS:
            return header
    raise truncated("JPEG")


def _frame(header: list[_Segment]) -> _Segment:
    frames = [segment for segment in header if segment.marker in _FRAMES]
    body = frames[0].body if len(frames) == 1 else b""
    if len(body) < 9 or len(body) != 6 + 3 * body[5] or b"\0\0" in (body[1:3], body[3:5]):
        raise SampleError("damaged JPEG: its header gives no valid size")
    if body[0] != 8:
        raise SampleError(
            f"a {body[0]}-bit JPEG, which neither DALI nor Pillow decodes; "
            "convert it to PNG or to an 8-bit JPEG"
        )
    return frames[0]


def _is_ordinary(header: list[_Segment], frame: _Segment) -> bool:
    """Whether it is Huffman-coded grey or YCbCr, which libjpeg and nvJPEG both decode."""
    if frame.marker not in _HUFFMAN_FRAMES or all(s.marker != _DHT for s in header):
        return False
    names, samplings = frame.body[6::3], frame.body[7::3]
    is_ycbcr = not names.startswith(b"R") and not any(
        s.marker == _APP14 and s.body.startswith(b"Adobe") and s.body[11:12] not in (b"", b"\1")
        for s in header
    )
    return len(names) == 1 or (
        is_ycbcr and samplings[0] in _NVJPEG_LUMA_SAMPLINGS and samplings[1:] == b"\x11\x11"
    )


def _shapes_pixels(segment: _Segment) -> bool:
    """Tables do, and so do the JFIF and Adobe segments, which name the colour space."""
    return segment.marker <= _APP0 or segment.marker == _APP14


def _terminated(data: bytes, header: list[_Segment], frame: _Segment) -> bytes:
    """The file cut after its end marker, or given one if that is all it lacks."""
    scans = header[-1].start
    rest = list(_segments(data, scans))
    if rest[-1].marker == _EOI:
        return data[: rest[-1].end]
    # Arithmetic-coded data may stop anywhere, so only the end marker shows that it is whole.
    if frame.marker not in _HUFFMAN_FRAMES or not _has_every_scan(frame, rest):
        raise truncated("JPEG")

    data += _END
    # A strict decoder also objects to harmless flaws in metadata, so it is shown none.
    tables = [segment.encoded() for segment in header[:-1] if segment.marker < _APP0]
    colour_space = "CMYK" if frame.body[5] == 4 else "GRAY"
    try:
        bare = b"".join([_START, *tables, data[scans:]])
        simplejpeg.decode_jpeg(bare, colour_space, min_height=1, min_width=1, strict=True)
    except ValueError:
        raise truncated("JPEG") from None
    return data


def _has_every_scan(frame: _Segment, segments: list[_Segment]) -> bool:
    """A file cut between two scans decodes without complaint, blurred or short of a colour."""
    missing = set(product(frame.body[6::3], range(64)))
    for scan in (s.body for s in segments if s.marker == _SOS and len(s.body) >= 6):
        first, last, bits = scan[-3:] if frame.marker == _PROGRESSIVE_FRAME else (0, 63, 0)
        if bits & 0x0F == 0:
            missing -= set(product(scan[1:-3:2], range(first, last + 1)))
    return not missing
