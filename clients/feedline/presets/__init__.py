"""Short functions that return a recipe. Keywords that they do not know go on to the recipe."""

from feedline.presets._cifar import cifar_train
from feedline.presets._convmixer import convmixer
from feedline.presets._detection import detection
from feedline.presets._imagenet import IMAGENET_MEAN, IMAGENET_STD, imagenet_eval, imagenet_train
from feedline.presets._inception import inception
from feedline.presets._segmentation import segmentation
from feedline.presets._simclr import simclr
from feedline.presets._stackgan import stackgan

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "cifar_train",
    "convmixer",
    "detection",
    "imagenet_eval",
    "imagenet_train",
    "inception",
    "segmentation",
    "simclr",
    "stackgan",
]
