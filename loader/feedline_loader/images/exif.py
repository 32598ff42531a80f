"""Reading and writing a JPEG's orientation, which is stored in its EXIF or XMP metadata."""

import struct
from functools import cache

from PIL import ExifTags, Image

from feedline_loader.images.pillow import orientation_of

# For each orientation, whether the upright (y, x) axes run opposite to the stored axes.
FLIPPED_AXES = {2: (0, 1), 3: (1, 1), 4: (1, 0), 6: (0, 1), 7: (1, 1), 8: (1, 0)}

_EXIF = b"Exif\0\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_BYTE_ORDERS = {b"MM\0*": ">", b"II*\0": "<"}
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8), start=1))
_SHORT_TYPE = 3
_ENTRY_BYTES = 12


def read_orientation(app1_bodies: list[bytes]) -> tuple[int, bool]:
    """Return the orientation (1 to 8) that Pillow reads, and whether DALI is sure to agree."""
    exifs = [body[len(_EXIF) :] for body in app1_bodies if body.startswith(_EXIF)]
    xmp = next((body for body in reversed(app1_bodies) if body.startswith(_XMP)), b"")

    values = _parse_orientations(exifs[0]) if exifs else []
    exif_is_first = not any(body.startswith(_EXIF) for body in app1_bodies[1:])
    if exif_is_first and values is not None:
        if len(values) == 1:
            return values[0], True
        _, in_xmp, xmp_value = xmp.partition(b"tiff:Orientation")
        if not values and (not in_xmp or xmp_value.startswith((b'="1', b">1"))):
            return 1, True

    image = Image.Image()
    image.info = {"exif": _EXIF + b"".join(exifs), "xmp": xmp} if exifs else {"xmp": xmp}
    return orientation_of(image), False


@cache
def encode_orientation(orientation: int) -> bytes:
    """Build the body of an APP1 segment that contains only the orientation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def _parse_orientations(tiff: bytes) -> list[int] | None:
    """The orientation values in the first EXIF directory, or None if it is malformed.

    Decoders disagree on how to read a malformed directory.
    """
    order = _BYTE_ORDERS.get(tiff[:4])
    if order is None or len(tiff) < 8:
        return None
    (start,) = struct.unpack_from(order + "I", tiff, 4)
    if not 8 <= start <= len(tiff) - 2:
        return None
    end = start + 2 + _ENTRY_BYTES * struct.unpack_from(order + "H", tiff, start)[0]
    if end > len(tiff):
        return None

    values = []
    for tag, kind, count, field in struct.iter_unpack(order + "HHI4s", tiff[start + 2 : end]):
        if kind not in _TYPE_BYTES:
            return None
        length = count * _TYPE_BYTES[kind]
        if length > 4 and struct.unpack(order + "I", field)[0] + length > len(tiff):
            return None
        if tag == ExifTags.Base.Orientation:
            (value,) = struct.unpack_from(order + "H", field)
            if (kind, count) != (_SHORT_TYPE, 1) or value > 8:
                return None
            values.append(value or 1)  # Pillow and DALI both take 0 as upright.
    return values
