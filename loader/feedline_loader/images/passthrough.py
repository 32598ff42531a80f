"""Recognizing PNG and WebP files that DALI decodes like Pillow, and so need no transcoding."""

import struct

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_FIRST_CHUNK_OFFSET = 8
_CHUNK_OVERHEAD_BYTES = 12
_PNG_HEADER = struct.Struct(">IIBB")
_HAS_COLOUR, _HAS_ALPHA = 2, 4
_ANIMATION_CHUNKS = (b"acTL", b"fcTL", b"fdAT")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
# If grey output is requested for a colour PNG that has one of these chunks, Pillow must decode the
# file, because DALI's conversion to grey would round some pixels differently.
_COLOUR_SPACE_CHUNKS = (b"gAMA", b"sRGB", b"iCCP", b"cHRM", b"cICP")

_WEBP_HEADER_BYTES = 30
_SIDE_MASK = 0x3FFF
_WEBP_HAS_ALPHA = 0x10


def may_be_transparent(data: bytes | memoryview) -> bool:
    """Whether a file that DALI could decode has transparency, which DALI would drop."""
    header = bytes(data[:_WEBP_HEADER_BYTES])
    if len(header) < _WEBP_HEADER_BYTES:
        return False
    if header[8:16] == b"WEBPVP8L":
        return bool(header[24] & _WEBP_HAS_ALPHA)
    if not header.startswith(PNG_SIGNATURE):
        return False
    *_, colour_type = _PNG_HEADER.unpack_from(header, len(PNG_SIGNATURE))
    start = _FIRST_CHUNK_OFFSET
    while (kind := bytes(data[start + 4 : start + 8])) not in (b"", b"IDAT", b"tRNS"):
        start += _CHUNK_OVERHEAD_BYTES + int.from_bytes(data[start : start + 4], "big")
    return bool(colour_type & _HAS_ALPHA) or kind == b"tRNS"


def strip_png(
    data: bytes, *, grey: bool, exif: bool, transparency: bool = False
) -> tuple[bytes, tuple[int, int] | None]:
    """Remove the optional chunks that cannot affect the pixels.

    If such a chunk is flawed, libpng prints a warning at every decode and Pillow may refuse the
    file. Returns the stripped file and its (height, width). The size is None if Pillow must decode
    the file, for example because it is incomplete, animated or deeper than 8 bits, or because
    `exif` is set and the file may have an orientation. With `transparency`, the chunk that makes
    some colours transparent is kept for Pillow.
    """
    if len(data) < len(PNG_SIGNATURE) + _PNG_HEADER.size:
        return data, None
    width, height, bits, colour_type = _PNG_HEADER.unpack_from(data, len(PNG_SIGNATURE))
    needs_pillow = not height or not width or bits > 8
    converts_to_grey = grey and colour_type & _HAS_COLOUR

    kept: list[memoryview] = []
    kind, kept_from, start = b"", 0, _FIRST_CHUNK_OFFSET
    while kind != b"IEND":
        length, kind = int.from_bytes(data[start : start + 4], "big"), data[start + 4 : start + 8]
        body, end = start + 8, start + _CHUNK_OVERHEAD_BYTES + length
        if end > len(data):
            needs_pillow = True
            break
        may_hold_orientation = kind == b"eXIf" or (
            kind in _TEXT_CHUNKS and data.startswith(_ORIENTATION_KEYWORDS, body, body + length)
        )
        is_wanted = (exif and may_hold_orientation) or (transparency and kind == b"tRNS")
        if kind in _ANIMATION_CHUNKS or is_wanted:
            needs_pillow = True
        elif kind[:1].islower():  # A lowercase first letter marks an optional chunk.
            needs_pillow |= bool(converts_to_grey and kind in _COLOUR_SPACE_CHUNKS)
            kept.append(memoryview(data)[kept_from:start])
            kept_from = end
        start = end
    stripped = b"".join([*kept, memoryview(data)[kept_from:]]) if kept else data
    return stripped, (None if needs_pillow else (height, width))


def webp_size(data: bytes) -> tuple[int, int] | None:
    """Height and width of a complete WebP with one frame and no metadata, else None."""
    if not data.startswith(b"RIFF") or len(data) < _WEBP_HEADER_BYTES:
        return None
    length, kind = struct.unpack_from("<I8s", data, 4)
    if 8 + length > len(data):
        return None
    if kind == b"WEBPVP8 " and data[23:26] == b"\x9d\x01\x2a":
        width, height = (side & _SIDE_MASK for side in struct.unpack_from("<HH", data, 26))
        return (height, width) if height and width else None
    if kind == b"WEBPVP8L" and data[20:21] == b"\x2f":
        (sides,) = struct.unpack_from("<I", data, 21)
        return (sides >> 14 & _SIDE_MASK) + 1, (sides & _SIDE_MASK) + 1
    return None
