"""`Decode(reduced=True)`: Pillow decodes a JPEG at 1/2, 1/4 or 1/8 size, which DALI cannot."""

import io
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, Image, ImageOps

from feedline_loader.images.exif import FLIPPED_AXES
from feedline_loader.planning.steps import Array, ImageJob, Resample
from feedline_protocol.ops import Decode

# A reduced decode must leave the image at least this many times as large as the resize's output, so
# that the resize smooths out the decoder's coarse scaling.
_MIN_REMAINING_SCALE = 1.25
# A JPEG with more pixels than this is never reduced: DALI decodes it at full size. The limit is a
# constant, so that results do not depend on --max-pixels.
_MAX_REDUCED_PIXELS = 178_956_970


def reduction_factors(job: ImageJob) -> Array:
    """The factor by which the decoder may shrink each image: 1, 2, 4 or 8."""
    steps = [view.first_resample for view in job.views.values()]
    if any(step.filter not in ("bilinear", "bicubic") for step in steps):
        return np.ones(len(job), np.int64)
    scale = np.min([step.scale().min(axis=1) for step in steps], axis=0) / _MIN_REMAINING_SCALE
    return np.asarray(2 ** np.clip(np.log2(scale).astype(np.int64), 0, 3))


def decode_reduced(file: Any, op: Decode, factor: int) -> tuple[Array, Array] | None:
    """Return the pixels and their origin in the full-size image, or None to fall back to DALI."""
    try:
        image = Image.open(io.BytesIO(file), formats=["JPEG"])
        width, height = image.size
        mode = "RGB" if op.channels == 3 else "L"
        image.draft(mode, (width // factor, height // factor))
        is_reduced = image.size == (-(-width // factor), -(-height // factor))
        if not is_reduced or image.mode == "CMYK" or width * height > _MAX_REDUCED_PIXELS:
            return None
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if op.exif else 1
        if orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        pixels = np.atleast_3d(np.asarray(image.convert(mode)))
    except Exception:  # DALI, not Pillow, decides whether a damaged file is a bad sample.
        return None
    # The last reduced row and column extend past the image. A flip moves that padding to the start.
    padding = np.array([-height % factor, -width % factor])
    if orientation in (5, 6, 7, 8):
        padding = padding[::-1]
    return pixels, -padding * FLIPPED_AXES.get(orientation, 0)


def scale_down(step: Resample, factors: Array) -> Resample:
    """Adapt a step to images that were decoded smaller by these factors."""
    if factors.max() == 1:
        return step
    divisor = factors[:, None]
    window = np.hstack([step.window[:, :2] // divisor, -(-step.window[:, 2:] // divisor)])
    return replace(step, window=window, box=step.box / divisor)
