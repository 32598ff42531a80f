"""The loader's state during a Keras `fit` on TensorFlow, whose iterators read far ahead."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from feedline._keras import callback as common
from feedline._warnings import warn
from feedline_protocol.errors import StateError


class _Logs(dict[str, Any]):
    """A step's logs, as a dict that `KerasProgress.has_fit_failed` can refer to weakly."""


class LoaderState(common.LoaderState):
    """A Keras callback that keeps prefetched batches out of the loader's saved state.

    Takes the result of `feedline.tensorflow.dataset()`. See the base class for where `fit` starts.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._is_step_due = False
        self._iterator: Any = None
        self._logs: weakref.ref[_Logs] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        # If an earlier fit raised an error, its _TrainFunction may still be on the model.
        if stale := _unwrap_train_function(self.model):
            stale._drop_iterator()
        self._drop_iterator()
        super().on_train_begin(logs)
        _wrap_train_function(self.model, self)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch and self._first_step < 0 and _is_tf_keras(self.model):
            warn(
                f"tf_keras resumes at step {batch} of an epoch, but the data starts over unless "
                "its state was loaded. Call load_state_dict(), or back up only at an epoch's end."
            )
        super().on_train_batch_begin(batch, logs)
        self._is_step_due = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._iterator is None:
            # `_train` has not counted this step. It runs only when `fit` passes a TensorFlow
            # iterator, and not with Keras's other backends or in a hand-written loop.
            super().on_train_batch_end(batch, logs)
        elif (step_logs := self._logs) and step_logs() is not None:
            self._loader._training.step_logs = step_logs
        self._is_step_due = False

    def on_train_end(self, logs: Any = None) -> None:
        self._detach(self.model)
        super().on_train_end(logs)

    # tf_keras calls these three methods on every callback, and Keras 3's base class lacks them.

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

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
        batches = common.to_int(model.steps_per_execution) * self._loader.batches_per_step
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


def _is_tf_keras(model: Any) -> bool:
    return isinstance(model, tf.Module)
