"""The loader's state during a Keras `fit`."""

from typing import Any

import keras

from feedline._keras.loader import KerasLoader
from feedline_protocol.errors import RecipeError


class LoaderState(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that keeps prefetched batches out of the loader's saved state.

    Takes the result of `dataset()`. With this callback, `fit` starts at the loaded state if there
    is one, else where the last `fit` stopped or at `initial_epoch`. Reading from other iterators
    does not move that start. When `fit` ends, the loader is rewound to just after the last batch
    that was trained on.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        loader = getattr(dataset, "loader", None)
        if not isinstance(loader, KerasLoader):
            raise RecipeError(
                "LoaderState takes the data set that Feedline's dataset() returned, before any "
                f"map() or prefetch(), but got a {type(dataset).__name__}."
            )
        self._loader = loader
        loader._tracker.expects_callback = True
        self._epoch, self._first_step, self._has_started = 0, -1, False

    def state_dict(self) -> dict[str, Any]:
        """The loader's state after the steps trained so far."""
        return self._loader.state_dict()

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_started, self._first_step = False, -1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        loader, self._epoch = self._loader, epoch
        updates = to_int(getattr(getattr(self.model, "optimizer", None), "iterations", 0))
        if not self._has_started:
            if epoch and loader.epoch_start == (epoch, updates):
                # BackupAndRestore has put the model back to the start of the epoch that failed,
                # so the data must start there too, and not where the failed fit stopped.
                loader._training.forget_run()
            loader._start_training(epoch, self._batches_per_epoch())
            self._has_started = True
        loader.epoch_start = (epoch, updates)
        loader._training.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._has_started:  # A hand-written loop need not report its epochs.
            self.on_epoch_begin(0)
        self._first_step = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = batch - self._first_step + 1
        self._loader._training.count(steps * self._loader.batches_per_step)

    def on_train_end(self, logs: Any = None) -> None:
        self._loader._training.stop()

    def _batches_per_epoch(self) -> int | None:
        if not (steps := (self.params or {}).get("steps")):
            return None
        if isinstance(self.model, keras.Model):
            # Keras 3 runs steps in groups of steps_per_execution, and completes the last group even
            # if that goes past steps_per_epoch. Round up to match. tf_keras does not do that.
            steps += -steps % getattr(self.model, "steps_per_execution", 1)
        return int(steps) * self._loader.batches_per_step


def to_int(value: Any) -> int:
    return int(value.numpy() if hasattr(value, "numpy") else value)
