"""Feedline for PyTorch."""

from feedline.torch._data_loader import DataLoader
from feedline.torch._loader import Loader

__all__ = ["DataLoader", "Loader"]
