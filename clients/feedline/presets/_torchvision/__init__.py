"""Turning torchvision's transforms into ops."""

from feedline.presets._torchvision.batch_warning import warn_if_random_per_batch
from feedline.presets._torchvision.preset import from_torchvision
from feedline.presets._torchvision.translation import Translation, translate

__all__ = ["Translation", "from_torchvision", "translate", "warn_if_random_per_batch"]
