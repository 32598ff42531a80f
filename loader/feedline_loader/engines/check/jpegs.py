"""Small JPEGs of each form, made by code."""

import io
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image

# Pillow's mode and `save` options for each form. Pillow's default subsampling is 4:2:0.
_FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "4:2:0": ("RGB", {}),
    "4:2:2": ("RGB", {"subsampling": "4:2:2"}),
    "4:4:4": ("RGB", {"subsampling": "4:4:4"}),
    "restart markers": ("RGB", {"restart_marker_rows": 1}),
    "rotated": ("RGB", {}),
    "progressive": ("RGB", {"progressive": True}),
    "grey": ("L", {}),
    "CMYK": ("CMYK", {}),
}
FORMS = tuple(_FORMS)
_QUARTER_TURN = 6


def make_jpeg(form: str, seed: int) -> bytes:
    """A JPEG of 200 to 300 pixels a side. The seed chooses its size and its content."""
    mode, options = _FORMS[form]
    exif = Image.Exif()
    if form == "rotated":
        exif[ExifTags.Base.Orientation] = _QUARTER_TURN
        options = {"exif": exif}
    file = io.BytesIO()
    _picture(seed).convert(mode).save(file, "JPEG", quality=90, **options)
    return file.getvalue()


@cache
def _picture(seed: int) -> Image.Image:
    """Fine detail in brightness, over smooth colours.

    The detail reveals a shift by one pixel. The colours are smooth because correct decoders may
    interpolate them differently.
    """
    random = np.random.default_rng(seed)
    height, width = random.integers(200, 300, 2).tolist()
    coarse = Image.fromarray(random.integers(50, 206, (6, 6, 3), np.uint8))
    colours = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray((colours + random.integers(-30, 31, (height, width, 1))).astype("u1"))
