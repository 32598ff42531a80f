"""Feedline for MindSpore."""

from feedline.mindspore._callback import LoaderState
from feedline.mindspore._dataset import FeedlineDataset, dataset

__all__ = ["FeedlineDataset", "LoaderState", "dataset"]
