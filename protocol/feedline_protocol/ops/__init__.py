"""The ops that a Field can list, as parameters only. `feedline_loader` implements them."""

from feedline_protocol.ops.affine import RandomAffine, RandomRotation
from feedline_protocol.ops.aspect_buckets import AspectBuckets, aspect_sizes
from feedline_protocol.ops.call import Call
from feedline_protocol.ops.colour import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from feedline_protocol.ops.geometry import (
    CenterCrop,
    CentralAspect,
    CentralFraction,
    Letterbox,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResize,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from feedline_protocol.ops.images import Decode, Layout, Normalize, RawPixels
from feedline_protocol.ops.masks import Mask
from feedline_protocol.ops.mixing import CutMix, MixUp, MixUpOrCutMix, RandomErasing, SoftLabels
from feedline_protocol.ops.pairs import SameGeometry
from feedline_protocol.ops.policies import RandAugment, RandomApply, TimmAugment, TrivialAugmentWide
from feedline_protocol.ops.values import (
    Boxes,
    Cast,
    Noise,
    Offset,
    OriginalSize,
    Pad,
    PerBox,
    Ragged,
    RandomRow,
    Reshape,
    Text,
)

_Image = Decode | RawPixels | Normalize | Layout
_Resize = Resize | RandomResize | Letterbox | AspectBuckets
_Crop = CenterCrop | CentralAspect | CentralFraction | RandomCrop | RandomResizedCrop
_Affine = RandomHorizontalFlip | RandomVerticalFlip | RandomRotation | RandomAffine
_Colour = ColorJitter | GaussianBlur | RandomGrayscale | RandomSolarize
_Policy = RandomApply | RandAugment | TimmAugment | TrivialAugmentWide
_Mixing = RandomErasing | MixUp | CutMix | MixUpOrCutMix | SoftLabels
_Annotation = Mask | Boxes | PerBox | OriginalSize | SameGeometry
_Value = Cast | Offset | Reshape | RandomRow | Noise | Text | Pad | Ragged

Op = _Image | _Resize | _Crop | _Affine | _Colour | _Policy | _Mixing | _Annotation | _Value | Call

__all__ = [
    "AspectBuckets",
    "Boxes",
    "Call",
    "Cast",
    "CenterCrop",
    "CentralAspect",
    "CentralFraction",
    "ColorJitter",
    "CutMix",
    "Decode",
    "GaussianBlur",
    "Layout",
    "Letterbox",
    "Mask",
    "MixUp",
    "MixUpOrCutMix",
    "Noise",
    "Normalize",
    "Offset",
    "Op",
    "OriginalSize",
    "Pad",
    "PerBox",
    "Ragged",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomRow",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RawPixels",
    "Reshape",
    "Resize",
    "SameGeometry",
    "SoftLabels",
    "Text",
    "TimmAugment",
    "TrivialAugmentWide",
    "aspect_sizes",
]
