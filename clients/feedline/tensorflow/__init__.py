"""Feedline for TensorFlow and Keras."""

from feedline.tensorflow._callback import LoaderState
from feedline.tensorflow._dataset import dataset

__all__ = ["LoaderState", "dataset"]
