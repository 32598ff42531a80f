"""Feedline for PyTorch."""

from feedline.torch._loader import Loader

__all__ = ["Loader"]
