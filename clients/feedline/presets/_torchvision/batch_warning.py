"""Noticing a random torchvision transform that is given whole batches."""

from typing import Any

from feedline._warnings import warn
from feedline.presets._torchvision.matching import is_torchvision

_OTHER_RANDOM = {
    "AugMix", "AutoAugment", "ColorJitter", "ElasticTransform", "GaussianBlur", "JPEG",
    "ScaleJitter", "TrivialAugmentWide",
}  # fmt: skip


def warn_if_random_per_batch(transform: object) -> None:
    if name := _first_random(transform):
        warn(
            f"Loader(transform=) is called once for each batch, so {name} gives all images of a "
            "batch the same crop, flip or colours. To transform each image by itself, put "
            "ops.Call(transform) in the recipe, or use presets.from_torchvision(source, transform)."
        )


def _first_random(transform: Any) -> str | None:
    """The name of the first torchvision transform that draws its parameters once for each call."""
    name = _torchvision_name(transform)
    if name == "Compose" or type(transform).__name__ == "Sequential":
        steps = transform.transforms if name else getattr(transform, "children", tuple)()
        return next(filter(None, map(_first_random, steps)), None)
    if name in ("RandomApply", "RandomChoice") and all(
        _torchvision_name(inner) in ("MixUp", "CutMix") for inner in transform.transforms
    ):
        return None  # These are meant for batches.
    return name if name.startswith("Rand") or name in _OTHER_RANDOM else None


def _torchvision_name(transform: object) -> str:
    """The name of the torchvision class that the transform is or extends, or else ""."""
    return next((kind.__name__ for kind in type(transform).__mro__ if is_torchvision(kind)), "")
