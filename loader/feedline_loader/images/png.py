"""Which PNGs DALI decodes as Pillow does."""

import struct

SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"

_FIRST_CHUNK = 8
_CHUNK_FRAME_BYTES = 12
_HEADER = struct.Struct(">IIBB")
_HAS_COLOUR = 2
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
# Given one of these, libpng makes grey in linear light.
_COLOUR_SPACE_CHUNKS = (b"gAMA", b"sRGB", b"iCCP", b"cHRM", b"cICP")


def size_if_ordinary(data: bytes, *, grey: bool, exif: bool) -> tuple[int, int] | None:
    """Height and width of a whole, still PNG of up to 8 bits that needs no turning."""
    if len(data) < len(SIGNATURE) + _HEADER.size:
        return None
    width, height, bits, colour_type = _HEADER.unpack_from(data, len(SIGNATURE))
    if not height or not width or bits > 8:
        return None
    drops_colour = grey and colour_type & _HAS_COLOUR

    start = _FIRST_CHUNK
    while start + _CHUNK_FRAME_BYTES <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        body, start = start + 8, start + _CHUNK_FRAME_BYTES + length
        if kind == b"IEND" and start <= len(data):
            return height, width
        may_turn = kind == b"eXIf" or (
            kind in _TEXT_CHUNKS and data.startswith(_ORIENTATION_KEYWORDS, body, body + length)
        )
        if kind == b"acTL" or (exif and may_turn):
            return None
        if drops_colour and kind in _COLOUR_SPACE_CHUNKS:
            return None
    return None
