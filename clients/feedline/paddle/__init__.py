"""Feedline for PaddlePaddle."""

from feedline.paddle._loader import Loader

__all__ = ["Loader"]
