"""Feedline for TensorFlow and Keras."""

from feedline.tensorflow._callback import LoaderState
from feedline.tensorflow._dataset import dataset
from feedline.tensorflow._directory import image_dataset_from_directory

__all__ = ["LoaderState", "dataset", "image_dataset_from_directory"]
