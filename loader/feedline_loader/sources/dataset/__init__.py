"""`Dataset`: a user's map-style data set. Only worker processes load it or run its code."""

from feedline_loader.sources.dataset.source import DatasetSource

__all__ = ["DatasetSource"]
