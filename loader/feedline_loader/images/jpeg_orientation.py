"""A JPEG's orientation as Pillow reads it, and whether DALI would read the same."""

import struct

from PIL import ExifTags, Image

from feedline_loader.images.pillow import orientation_of

_EXIF = b"Exif\0\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_BYTE_ORDERS = {b"MM\0*": ">", b"II*\0": "<"}
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8), start=1))
_SHORT = 3
_ENTRY_BYTES = 12


def read_orientation(app1_bodies: list[bytes]) -> tuple[int, bool]:
    """The orientation, 1 to 8, and whether it is written so that all readers agree on it."""
    exifs = [body[len(_EXIF) :] for body in app1_bodies if body.startswith(_EXIF)]
    xmp = next((body for body in reversed(app1_bodies) if body.startswith(_XMP)), b"")

    stated = _stated_orientations(exifs[0]) if exifs else []
    comes_first = not any(body.startswith(_EXIF) for body in app1_bodies[1:])
    if comes_first and stated is not None:
        if len(stated) == 1:
            return stated[0], True
        if not stated and b"tiff:Orientation" not in xmp:
            return 1, True

    holder = Image.Image()
    holder.info = {"exif": _EXIF + b"".join(exifs), "xmp": xmp} if exifs else {"xmp": xmp}
    return orientation_of(holder), False


def exif_stating(orientation: int) -> bytes:
    """The body of an APP1 segment that holds nothing else."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def _stated_orientations(tiff: bytes) -> list[int] | None:
    """Those in the first directory, or None if it has a flaw that readers treat differently."""
    order = _BYTE_ORDERS.get(tiff[:4])
    if order is None or len(tiff) < 8:
        return None
    (start,) = struct.unpack_from(order + "I", tiff, 4)
    if not 8 <= start <= len(tiff) - 2:
        return None
    end = start + 2 + _ENTRY_BYTES * struct.unpack_from(order + "H", tiff, start)[0]
    if end > len(tiff):
        return None

    stated = []
    for tag, kind, count, field in struct.iter_unpack(order + "HHI4s", tiff[start + 2 : end]):
        if kind not in _TYPE_BYTES:
            return None
        length = count * _TYPE_BYTES[kind]
        if length > 4 and struct.unpack(order + "I", field)[0] + length > len(tiff):
            return None
        if tag == ExifTags.Base.Orientation:
            (value,) = struct.unpack_from(order + "H", field)
            if (kind, count) != (_SHORT, 1) or not 1 <= value <= 8:
                return None
            stated.append(value)
    return stated
