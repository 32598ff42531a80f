"""The loader's state during a Keras `fit`."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from feedline._warnings import warn
from feedline.tensorflow._loader import DatasetLoader
from feedline_protocol.errors import RecipeError, StateError


class _Logs(dict[str, Any]):
    """A step's logs, as a dict that `KerasProgress.has_fit_failed` can refer to weakly."""


class LoaderState(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that keeps prefetched batches out of the loader's saved state.

    Takes the result of `feedline.tensorflow.dataset()`. With this callback, `fit` starts at the
    loaded state if there is one, else where the last `fit` stopped or at `initial_epoch`. Reading
    from other iterators does not move that start. When `fit` ends, the loader is rewound to
    just after the last batch that was trained on.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        loader = getattr(dataset, "loader", None)
        if not isinstance(loader, DatasetLoader):
            raise RecipeError(
                "LoaderState takes the data set that feedline.tensorflow.dataset() returned, "
                f"before any map() or prefetch(), but got a {type(dataset).__name__}."
            )
        self._loader = loader
        loader._tracker.expects_callback = True
        self._epoch, self._first_step = 0, -1
        self._has_started = self._is_step_due = False
        self._iterator: Any = None
        self._logs: weakref.ref[_Logs] | None = None

    def state_dict(self) -> dict[str, Any]:
        """The loader's state after the steps trained so far."""
        return self._loader.state_dict()

    def on_train_begin(self, logs: Any = None) -> None:
        # If an earlier fit raised an error, its _TrainFunction may still be on the model.
        if stale := _unwrap_train_function(self.model):
            stale._drop_iterator()
        self._drop_iterator()
        self._has_started, self._first_step = False, -1
        _wrap_train_function(self.model, self)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        loader, self._epoch = self._loader, epoch
        updates = _to_int(getattr(getattr(self.model, "optimizer", None), "iterations", 0))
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
        if batch and self._first_step < 0 and _is_tf_keras(self.model):
            warn(
                f"tf_keras resumes at step {batch} of an epoch, but the data starts over unless "
                "its state was loaded. Call load_state_dict(), or back up only at an epoch's end."
            )
        self._first_step, self._is_step_due = batch, True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        training = self._loader._training
        if self._iterator is None:
            # `_train` has not counted this step. It runs only when `fit` passes a TensorFlow
            # iterator, and not with Keras's other backends or in a hand-written loop.
            training.count((batch - self._first_step + 1) * self._loader.batches_per_step)
        elif (step_logs := self._logs) and step_logs() is not None:
            training.step_logs = step_logs
        self._is_step_due = False

    def on_train_end(self, logs: Any = None) -> None:
        self._detach(self.model)
        self._loader._training.stop()

    # tf_keras calls these three methods on every callback, and Keras 3's base class lacks them.

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def _batches_per_epoch(self) -> int | None:
        if not (steps := (self.params or {}).get("steps")):
            return None
        if not _is_tf_keras(self.model):
            # Keras 3 runs steps in groups of steps_per_execution, and completes the last group even
            # if that goes past steps_per_epoch. Round up to match.
            steps += -steps % getattr(self.model, "steps_per_execution", 1)
        return int(steps) * self._loader.batches_per_step

    def _train(self, model: Any, function: Callable[[Any], Any], iterator: Any) -> Any:
        training = self._loader._training
        is_step_due, self._is_step_due = self._is_step_due, False
        is_replaced = self._iterator is not None and iterator is not self._iterator
        has_failed = is_replaced and (self._first_step > 0 or training.has_fit_failed)
        if has_failed or not (is_step_due and training.is_active):
            # The fit with this callback raised an error, and this is a later fit without it.
            self._iterator = self._iterator if is_replaced else None
            self._detach(model)
            training.stop()
            return function(iterator)
        training.step_logs = None
        if iterator is not self._iterator:
            self._drop_iterator()
            self._iterator = iterator
            training.begin_iterator()
        batches = _to_int(model.steps_per_execution) * self._loader.batches_per_step
        training.begin_call()
        try:
            logs = _Logs(function(iterator))
        except StopIteration:
            raise
        except tf.errors.OutOfRangeError:
            # In tf_keras, a call that runs out of data has still trained on the batches it got.
            training.count(batches - 1)
            self._check_fit_goes_on(model)
            raise
        except BaseException:
            self.on_train_end()
            raise
        training.count_up_to(batches)
        self._logs = weakref.ref(logs)
        return logs

    def _check_fit_goes_on(self, model: Any) -> None:
        has_more_epochs = self.params["steps"] and self._epoch + 1 < self.params["epochs"]
        if _is_tf_keras(model) and has_more_epochs:
            self.on_train_end()
            raise StateError(
                f"Epoch {self._epoch} ran out of batches, as it does after a resume in mid-epoch, "
                "and tf_keras would skip all later epochs. Use repeat=None with steps_per_epoch, "
                "or Keras 3."
            )

    def _detach(self, model: Any) -> None:
        _unwrap_train_function(model)
        self._drop_iterator()

    def _drop_iterator(self) -> None:
        """Close the iterator that Keras is done with, or its prefetching could begin a new pass."""
        iterator, self._iterator = self._iterator, None
        if iterator is not None:
            _close_iterator(iterator)


class _TrainFunction:
    """Wraps a model's `train_function`, so that `LoaderState` sees each step's iterator.

    The wrapper runs after all callbacks, so no callback can read the data between the wrapper and
    the step.
    """

    def __init__(self, callback: LoaderState, model: Any) -> None:
        self.callback, self.model, self.function = callback, model, model.train_function

    def __call__(self, *args: Any) -> Any:
        if isinstance(args[0], tf.data.Iterator | tf.distribute.DistributedIterator):
            return self.callback._train(self.model, self.function, *args)
        return self.function(*args)


def _wrap_train_function(model: Any, callback: LoaderState) -> None:
    """Relies on a Keras internal: `fit` calls `train_function(iterator)` for each step."""
    if getattr(model, "train_function", None):
        model.train_function = _TrainFunction(callback, model)


def _unwrap_train_function(model: Any) -> LoaderState | None:
    """Remove the model's wrapper, if it has one, and return the wrapper's callback."""
    if not isinstance(wrapper := getattr(model, "train_function", None), _TrainFunction):
        return None
    model.train_function = wrapper.function
    return wrapper.callback


def _close_iterator(iterator: Any) -> None:
    """TensorFlow has no close(). An iterator ends when its private attributes are released."""
    vars(iterator).clear()


def _to_int(value: Any) -> int:
    return int(value.numpy() if hasattr(value, "numpy") else value)


def _is_tf_keras(model: Any) -> bool:
    return isinstance(model, tf.Module)
