"""Functions that return common recipes. Extra keyword arguments are passed on to Recipe."""

from feedline.presets._arguments import IMAGENET_MEAN, IMAGENET_STD
from feedline.presets._boxes_and_masks import detection, segmentation
from feedline.presets._classification import (
    cifar_train,
    convmixer,
    imagenet_eval,
    imagenet_train,
    inception,
)
from feedline.presets._paired import paired
from feedline.presets._simclr import simclr
from feedline.presets._stackgan import stackgan
from feedline.presets._timm import timm
from feedline.presets._torchvision import from_torchvision

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "cifar_train",
    "convmixer",
    "detection",
    "from_torchvision",
    "imagenet_eval",
    "imagenet_train",
    "inception",
    "paired",
    "segmentation",
    "simclr",
    "stackgan",
    "timm",
]
