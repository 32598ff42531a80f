"""The loader's state during a Keras `fit`."""

from typing import Any

import keras

from feedline.tensorflow._loader import DatasetLoader
from feedline_protocol.errors import RecipeError


class LoaderState(keras.callbacks.Callback):  # type: ignore[misc]
    """Counts the steps trained, so that the state leaves out what TensorFlow has prefetched.

    List it before the callback that saves the state. When `fit` ends, the batches that were
    prefetched but not trained on go back to the loader.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        loader = getattr(dataset, "loader", None)
        if not isinstance(loader, DatasetLoader):
            raise RecipeError(
                "LoaderState takes the data set that feedline.tensorflow.dataset() returned, "
                f"from before any map() or prefetch(), but got a {type(dataset).__name__}."
            )
        self._loader = loader
        self._first_step = 0

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def on_train_begin(self, logs: Any = None) -> None:
        self._give_back()
        self._loader.take_back_probe()
        self._loader.trained = self._loader.steps

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_step = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loader = self._loader
        batches = (batch - self._first_step + 1) * loader.batches_per_step
        # With steps_per_execution, Keras counts on past the end of the data.
        loader.trained = min((loader.trained or 0) + batches, loader.steps)

    def on_train_end(self, logs: Any = None) -> None:
        self._give_back()

    def _give_back(self) -> None:
        """Also at the start, since a `fit` that raised never reached its end."""
        trained, self._loader.trained = self._loader.trained, None
        if trained is not None:
            self._loader.rewind(trained)
