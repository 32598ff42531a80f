"""The loader behind a data set. TensorFlow reads it on its own threads, often ahead of training."""

import atexit
import os
import threading
import time
import weakref
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from feedline._distributed.ranks import Ranks
from feedline._distributed.stores import Store
from feedline._keras.loader import KerasLoader
from feedline.tensorflow._store import CoordinationStore, coordinated_context
from feedline_protocol.errors import FeedlineError, RecipeError, StateError

THREAD_EXIT_SECONDS = 0.1
_exiting = threading.Event()
_active_loaders: "weakref.WeakSet[DatasetLoader]" = weakref.WeakSet()
# Loaders that release 0.1.0 pickled name this class.
_Start = namedtuple("_Start", "steps place is_keras_probe")


class DatasetLoader(KerasLoader):
    is_cached = False
    """Whether `cache()` or `snapshot()` was called. Both store one pass and replay it for ever."""

    @property
    def epoch(self) -> int:
        self._stop_failed_run()
        return super().epoch

    def peek(self) -> Any:
        self._stop_failed_run()
        return super().peek()

    def generate(self, cardinality: int | None) -> Iterator[Any]:
        """Yield the batches of one iterator. `cardinality` is the data set's declared length."""
        if _exiting.is_set():
            return
        self._stop_failed_run()
        self._check_next_pass(cardinality)
        _active_loaders.add(self)
        # atexit runs the newest handler first. Register again, so that this handler runs before
        # the connection's finalizer.
        atexit.unregister(_stop_prefetching_at_exit)
        atexit.register(_stop_prefetching_at_exit)
        batches = iter(self)
        while not _exiting.is_set():
            try:
                batch = [next(batches)]
            except StopIteration:
                return
            except FeedlineError as error:
                if _exiting.is_set():
                    return
                # TensorFlow re-raises the error as text, which would include the traceback.
                raise error.with_traceback(None) from None
            # Popped, so that this frame does not keep the batch's shared-memory slot in use.
            yield batch.pop()

    def _stop_failed_run(self) -> None:
        if self._training.has_fit_failed:
            self._training.stop()

    def _check_next_pass(self, cardinality: int | None) -> None:
        if self.is_cached and (start := self._tracker.next_start()).used and not start.ended:
            raise StateError(
                f"The data set resumes in the middle of epoch {start.epoch}, so cache() or "
                "snapshot() would keep only the rest of that epoch, for good. Remove that call, "
                "or resume at the start of an epoch."
            )
        if cardinality is not None and (steps := self.upcoming_steps or 0) > cardinality:
            raise RecipeError(
                f"batch_sampler now has {steps} batches, and the data set was made for "
                f"{cardinality}. Keep the sampler's length fixed, or remove its __len__."
            )

    def _find_store(self) -> Store | None:
        if coordinated_context() and self._ranks() == self._framework_ranks():
            return CoordinationStore(range(self.world_size))
        return super()._find_store()

    def _framework_ranks(self) -> Ranks | None:
        cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = cluster.cluster_spec().as_dict()
        if cluster.task_type not in ("chief", "worker") or not jobs:
            return None
        chiefs, workers = len(jobs.get("chief", ())), len(jobs.get("worker", ()))
        return Ranks(cluster.task_id + chiefs * (cluster.task_type == "worker"), chiefs + workers)


def _stop_prefetching_at_exit() -> None:
    """Close the loaders, and give TensorFlow's threads time to return from `generate`.

    A TensorFlow thread that is still running Python code at interpreter exit aborts the process.
    """
    _exiting.set()
    loaders = [loader for loader in _active_loaders if loader._pid == os.getpid()]
    for loader in loaders:
        loader.close()
    if loaders:
        time.sleep(THREAD_EXIT_SECONDS)
