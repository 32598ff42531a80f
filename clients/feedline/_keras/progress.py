"""Counting the steps that Keras has trained.

A "pass" is one iterator's run over the loader. A "look" is a pass that is not trained on, such as
`next(iter(dataset))`. Undoing a look rewinds the loader, so that training skips no batches.

Keras does not tell callbacks when it makes a new iterator, when a call trains on fewer batches
than `steps_per_execution`, or when `fit` raises an error. This module allows for all three.
"""

import time
import weakref
from collections.abc import Callable
from typing import Any

from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import Pass, PassTracker, lock
from feedline._checkpoint.training import TrainingProgress

_NEXT_PASS_SECONDS = 2.0
"""How long a prefetch thread may take from the end of one pass to the start of the next."""


class KerasProgress(TrainingProgress):
    def __init__(self, tracker: PassTracker) -> None:
        super().__init__(tracker)
        self.step_logs: weakref.ref[Any] | None = None
        """The last step's logs, which `fit` holds until it returns or raises."""
        self._next_start = Cursor.start_of(0)
        """Where the trainer's next iterator is to start."""
        self._passes_at_last_step = self._unconfirmed_steps = 0
        self._newest_before_call: Pass | None = None

    @property
    def has_fit_failed(self) -> bool:
        """Whether `fit` has released the last step's logs without calling `on_train_end`.

        Keras does not report errors to callbacks, so this is the only sign that `fit` has raised.
        """
        return self.step_logs is not None and self.step_logs() is None

    def start(self, epoch: int, start_of_epoch: Callable[[], Cursor]) -> None:
        super().start(epoch, start_of_epoch)
        self._next_start, self._passes_at_last_step = self.cursor, 0

    def begin_iterator(self) -> None:
        """Undo all looks and read-ahead. The trainer's new iterator must be the next to read.

        From here on, a new pass is the trainer's only if the trainer's previous pass has closed.
        """
        with lock:
            self._undo_looks()
            self._tracker.has_one_reader, self._unconfirmed_steps = True, 0

    def begin_epoch(self, epoch: int) -> None:
        """Record the trainer's epoch, and undo any looks if the trainer needs a new iterator.

        Looks are undone here only when `begin_iterator` is not called, as on other Keras backends.
        """
        with lock:
            self.epoch = epoch
            current, *later = self._tracker.training
            has_batches_left = current.is_finished and current.untrained
            if self._tracker.has_one_reader or current.is_running or has_batches_left:
                return
            is_read_ahead = any(each.is_finished for each in later[: self._passes_at_last_step])
            if is_read_ahead or any(each.is_open for each in later):
                # Whatever was read ahead from the dropped iterator will never be trained on.
                self._tracker.training[0] = self._trained_position()
            else:
                self._undo_looks()

    def count(self, steps: int) -> None:
        with lock:
            super().count(steps)
            self._passes_at_last_step = len(self._tracker.training) - 1

    def begin_call(self) -> None:
        """Call this just before the train function, and `count_up_to` just after it."""
        self._newest_before_call = self._tracker.training[-1]

    def count_up_to(self, steps: int) -> None:
        """Record a call that trained on `steps` batches, or on fewer if its iterator ran out."""
        self.count(self._unconfirmed_steps + 1)
        rest, deadline = steps - 1, time.monotonic() + _NEXT_PASS_SECONDS
        while (certain := self._certain_steps(rest)) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        # Steps in passes that may be looks stay unconfirmed, until another call on the same
        # iterator shows that the trainer did read them.
        counted = self._tracker.training[0].untrained if certain is None else certain
        self.count(counted)
        self._unconfirmed_steps = rest - counted

    def _certain_steps(self, steps: int) -> int | None:
        """How many of a call's `steps` were trained, or None if that is not known yet.

        Passes after the current one are the trainer's if its pipeline repeats, and else looks. A
        repeating pipeline has an open pass, except while its prefetch thread is between two passes.
        """
        with lock:
            current, *later = self._tracker.training
            if not later or steps <= current.untrained:
                return min(steps, current.untrained)
            # No callback runs during a call, so a pass that began in the call is not a look.
            is_repeating = later[-1].is_open or later[-1] is not self._newest_before_call
            return steps if is_repeating else None

    def stop(self) -> None:
        self.step_logs = None
        super().stop()

    def forget_run(self) -> None:
        """Forget where the last run stopped, because the model was restored to an earlier point."""
        self.stop()
        self._stopped_at = None

    def _undo_looks(self) -> None:
        tracker, position = self._tracker, self._trained_position()
        if tracker.training[0].trained:
            self._next_start = Cursor.start_of(position.cursor.epoch + 1)
        tracker.continue_from(position, tracker.requested_start or self._next_start)
        tracker.training = [position]
