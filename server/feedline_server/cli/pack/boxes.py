"""Converting a source's boxes to the features of TensorFlow's Object Detection API."""

from contextlib import suppress
from typing import Any

import numpy as np

from feedline_loader.images import pillow
from feedline_loader.images.boxes import boxes_in_pixels
from feedline_loader.images.exif import FLIPPED_AXES
from feedline_loader.limits import DataLimits
from feedline_loader.sources.tfrecord.example import FeatureValue
from feedline_protocol.ops import Boxes

_STORED = Boxes(("boxes",), "pixels", size_column="annotated_size")
BOX_COLUMNS = {"image", "label", *_STORED.extra_columns()}


def box_features(values: dict[str, Any], height: int, width: int) -> dict[str, FeatureValue]:
    """Annotations refer to the upright image, but these features to fractions of the stored one."""
    orientation = 1
    with suppress(Exception):  # As in `inspect_image`: DALI reads some files that Pillow cannot.
        orientation = pillow.orientation_of(
            pillow.open_image(values["image"], DataLimits().max_pixels)
        )
    size = (width, height) if orientation > 4 else (height, width)
    pixels = boxes_in_pixels(_STORED, [np.asarray(values["boxes"])], size, values["annotated_size"])
    ys, xs = pixels[:, 1::2] / size[0], pixels[:, ::2] / size[1]
    flips_y, flips_x = FLIPPED_AXES.get(orientation, (0, 0))
    ys, xs = 1 - ys[:, ::-1] if flips_y else ys, 1 - xs[:, ::-1] if flips_x else xs
    if orientation > 4:
        xs, ys = ys, xs
    sides = np.array([xs[:, 0], ys[:, 0], xs[:, 1], ys[:, 1]], np.float32)
    features: dict[str, FeatureValue] = dict(zip(Boxes().columns, sides, strict=True))
    return features | {"image/object/class/label": np.ravel(values["label"])}
