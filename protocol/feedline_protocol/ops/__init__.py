"""The ops that a field of a recipe can list."""

from feedline_protocol.ops.geometry import (
    CenterCrop,
    CentralFraction,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from feedline_protocol.ops.images import Decode, Layout, Normalize, RawPixels
from feedline_protocol.ops.values import (
    Boxes,
    Cast,
    Noise,
    Offset,
    Pad,
    PerBox,
    Ragged,
    RandomRow,
    Reshape,
    Text,
)

Op = (
    Boxes
    | Cast
    | CenterCrop
    | CentralFraction
    | Decode
    | Layout
    | Noise
    | Normalize
    | Offset
    | Pad
    | PerBox
    | Ragged
    | RandomHorizontalFlip
    | RandomResizedCrop
    | RandomRow
    | RawPixels
    | Reshape
    | Resize
    | Text
)

__all__ = [
    "Boxes",
    "Cast",
    "CenterCrop",
    "CentralFraction",
    "Decode",
    "Layout",
    "Noise",
    "Normalize",
    "Offset",
    "Op",
    "Pad",
    "PerBox",
    "Ragged",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRow",
    "RawPixels",
    "Reshape",
    "Resize",
    "Text",
]
