"""Feedline for JAX."""

from feedline.jax._loader import Loader

__all__ = ["Loader"]
