"""Feedline for Keras 3 on any back end. It needs TensorFlow only if that is the back end."""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() != "tensorflow":
    from feedline._keras.callback import LoaderState
    from feedline.keras._dataset import dataset
else:
    from feedline.tensorflow import LoaderState, dataset

__all__ = ["LoaderState", "dataset"]
