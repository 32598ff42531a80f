"""Converting stored values to 8-bit pixels, and noticing when that loses most of the image."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline_protocol.errors import SampleError
from feedline_protocol.ops import Decode

# An image that keeps at most this many of the 256 levels has lost most of its range. The limit is
# far lower with `value_range`, since a range that suits the data set may be wide for one image.
_FEW_LEVELS, _FEW_LEVELS_WITH_RANGE = 64, 4
_MAX_CLIPPED_SHARE = 0.05
_SAMPLED_PER_SIDE = 128
_FLAT_COLOUR_SPREAD = 8


class Conversion(NamedTuple):
    """The options of `Decode` that DALI's decoder lacks."""

    value_range: tuple[float, float] | None = None
    background: int | tuple[int, ...] | None = None
    bands: tuple[int, ...] | None = None

    @classmethod
    def of(cls, op: Decode) -> "Conversion":
        return cls(op.value_range, op.background, op.bands)


DEFAULT_CONVERSION = Conversion()


@dataclass(frozen=True)
class StoredImage:
    values: NDArray[Any]
    """[height, width, bands], in the file's own type."""
    full_range: tuple[int, int] | None
    """The values for black and white by the file's bit depth. None if it implies none."""
    mode: Literal["L", "LA", "La", "RGB", "RGBA", "RGBa"] | None
    """The meaning of the first bands, as a Pillow mode. None if the file does not say."""
    orientation: int = 1


def to_8_bits(stored: StoredImage, conversion: Conversion) -> tuple[Image.Image, str | None]:
    """The image, and a warning if most of its range was lost."""
    values, mode = _choose_bands(stored, conversion.bands)
    colour_bands = 3 if mode.startswith("RGB") else 1
    colours, alpha = values[..., :colour_bands], values[..., colour_bands:]
    if values.dtype == np.uint8:
        levels, loss = colours, None
    else:
        levels = to_levels(colours, stored.full_range, conversion.value_range)
        loss = _describe_lost_range(colours, levels, stored.full_range, conversion.value_range)
    if alpha.size:
        opaque = (0.0, 1.0) if alpha.dtype.kind == "f" else None
        levels = np.dstack([levels, to_levels(alpha, stored.full_range, opaque)])
    image = Image.frombytes(mode, values.shape[1::-1], levels.tobytes())
    return (image.convert(mode.upper()) if mode.endswith("a") else image), loss


def _choose_bands(stored: StoredImage, bands: tuple[int, ...] | None) -> tuple[NDArray[Any], str]:
    count = stored.values.shape[2]
    if bands is not None:
        if max(bands) >= count:
            raise SampleError(f"it has bands 0 to {count - 1}, but Decode has bands={bands}")
        return stored.values[..., list(bands)], "L" if len(bands) == 1 else "RGB"
    if stored.mode is None:
        raise SampleError(
            f"it has {count} bands, and does not say which are colours; choose 1 or 3 of them, "
            "as in Decode(bands=(2, 1, 0))"
        )
    return stored.values[..., : len(stored.mode)], stored.mode


def to_levels(
    values: NDArray[Any],
    full_range: tuple[int, int] | None,
    value_range: tuple[float, float] | None,
) -> NDArray[np.uint8]:
    if value_range is None and full_range == (0, 65535):
        return np.asarray(values >> 8, np.uint8)
    # float32 holds every 16-bit integer exactly.
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    with np.errstate(over="ignore", invalid="ignore"):
        if value_range is not None:
            low, high = value_range
            scaled = np.rint((scaled - low) * (255 / (high - low)))
        elif full_range is not None:
            low, high = full_range
            scaled = (scaled - low) * (256 / (high - low + 1))
    # Unlike clip, fmax turns NaN into 0.
    return np.asarray(np.minimum(np.fmax(scaled, 0), 255), np.uint8)


def _describe_lost_range(
    values: NDArray[Any],
    levels: NDArray[np.uint8],
    full_range: tuple[int, int] | None,
    value_range: tuple[float, float] | None,
) -> str | None:
    grid = tuple(slice(None, None, 1 + side // _SAMPLED_PER_SIDE) for side in values.shape[:2])
    is_finite = np.isfinite(values[grid])
    sampled, kept = values[grid][is_finite], np.unique(levels[grid][is_finite])
    if (distinct := len(np.unique(sampled))) < 2:
        return None
    few = _FEW_LEVELS_WITH_RANGE if value_range else _FEW_LEVELS
    low, high = value_range or full_range or (0, 255)
    clipped = np.mean((sampled < low) | (sampled > high))
    if clipped > _MAX_CLIPPED_SHARE and not value_range:
        effect = f"{clipped:.0%} of them are clipped"
    elif kept[-1] - kept[0] < few or len(kept) <= min(few, distinct / 4):
        effect = f"they keep only {len(kept)} of 256 levels"
    else:
        return None
    finite = values[np.isfinite(values)]
    return (
        f"its {values.dtype.name} values run from {finite.min():g} to {finite.max():g}, but "
        f"{low:g} to {high:g} is read as black to white, so {effect}; give the data's range as "
        "Decode(value_range=(low, high))"
    )


def remove_transparency(
    image: Image.Image, background: int | tuple[int, ...] | None
) -> tuple[Image.Image, str | None]:
    """Draw the image on the background. With no background, warn if only alpha holds the image."""
    if not image.has_transparency_data:
        return image, None
    drawing = image.convert("RGBA")
    if background is not None:
        colour = (background,) * 3 if isinstance(background, int) else background
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), drawing), None
    extrema: Any = drawing.getextrema()
    *colour_spreads, alpha_spread = (high - low for low, high in extrema)
    if max(colour_spreads) >= _FLAT_COLOUR_SPREAD or alpha_spread < _FLAT_COLOUR_SPREAD:
        return image, None
    return image, (
        "it is one flat colour once its transparency is dropped; draw it on a background, as in "
        "Decode(background=255)"
    )
