"""Short functions that return a recipe. Keywords that they do not know go on to the recipe."""

from feedline.presets._convmixer import convmixer
from feedline.presets._imagenet import IMAGENET_MEAN, IMAGENET_STD, imagenet_eval, imagenet_train

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "convmixer", "imagenet_eval", "imagenet_train"]
