"""What each op does. Importing a module here registers its ops."""

from feedline_loader.ops import boxes, geometry, padding, tensor, values

__all__ = ["boxes", "geometry", "padding", "tensor", "values"]
