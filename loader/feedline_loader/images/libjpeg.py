"""Decoding a batch of JPEGs without the GIL, with the libjpeg-turbo that comes with Pillow."""

import os
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import _imaging, features

from feedline_loader.images import _splice

IS_AVAILABLE = bool(
    # The original libjpeg gives other pixels than libjpeg-turbo, which is also DALI's decoder.
    features.check_feature("libjpeg_turbo") and _splice.load_libjpeg(os.fsencode(_imaging.__file__))
)


def decode(files: list[Any], sizes: NDArray[np.int64], channels: int) -> list[Any] | None:
    """The images as they are stored. None if any fails, or if Pillow lacks libjpeg-turbo."""
    if not IS_AVAILABLE:
        return None
    shapes = zip(*sizes.T.tolist(), repeat(channels), strict=False)
    images = list(map(np.empty, shapes, repeat(np.dtype(np.uint8))))
    return images if _splice.decode(files, images) else None
