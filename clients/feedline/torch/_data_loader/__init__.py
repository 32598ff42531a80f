"""`DataLoader`, which takes the place of PyTorch's class of that name."""

from feedline.torch._data_loader.data_loader import DataLoader

__all__ = ["DataLoader"]
