"""Each iterator's own progress, and the rule for which iterator the loader's state describes.

A loader can have several iterators at once, but `state_dict()` saves one position. The terms are:

- A *pass* is one iterator's run over the loader, such as a `for` loop. It lasts `repeat` epochs.
  It is *open* from its first read until its iterator is exhausted, fails or is dropped. It is
  *finished* once it has reached the end of its last epoch, even if it is still open.
- A *look* is a pass that only inspects data and is not trained on, such as `next(iter(loader))`.
  Nothing marks a pass as a look, so the tracker infers that from how the passes are read.
- The *followed* pass is the pass whose position the loader's state reports. It is the tracker's
  best guess at the training loop.
- A *set position* is a position chosen explicitly, as by `load_state_dict` or `set_epoch`.
- A *callback* is a hook in a framework's trainer that counts the trained steps. See `training.py`.
"""

import os
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import SupportsIndex

from feedline._checkpoint.cursor import Cursor
from feedline._warnings import warn
from feedline_protocol.errors import StateError

MAX_HISTORY = 4096
MAX_READ_AHEAD = 64
"""The most batches that a framework is expected to prefetch for one look."""

lock = threading.RLock()
"""Guards all passes, which frameworks advance on their own threads. Never held while waiting."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@dataclass(eq=False)
class Pass:
    """One iterator's progress. A `Pass` that is never opened just records a position."""

    start: Cursor
    cursor: Cursor
    steps: int
    """The loader's step count: this pass's batches, and those of the passes that led up to it."""
    history: deque[Cursor]
    """The cursor after each recent step, so that a state can leave out prefetched batches."""
    repeat: int | None = 1
    """The number of epochs in this pass. MindSpore's `repeat()` changes it between passes."""
    delivered: int = 0
    trained: int = 0
    """How many of the delivered batches a trainer's callback has counted."""
    is_open: bool = False
    is_finished: bool = False
    has_failed: bool = False
    has_set_start: bool = False
    """Whether this pass began at a set position, and not simply in the next unused epoch."""
    is_loop: bool = False
    """Whether this pass has delivered two batches in a row, as a training loop does.

    They still count as in a row if a look ran between them and its iterator was dropped.
    """
    last_active: int = 0
    """The tracker's `clock` at this pass's last batch, or when its iterator was created."""
    outer: "Pass | None" = field(default=None, repr=False)
    """The open pass inside which this pass began. The state returns to `outer` after a look."""

    @property
    def is_running(self) -> bool:
        return self.is_open and not self.is_finished

    @property
    def untrained(self) -> int:
        return self.delivered - self.trained

    def cursor_after(self, steps: int) -> Cursor:
        oldest = self.steps - len(self.history) + 1
        if not isinstance(steps, SupportsIndex) or not oldest <= steps <= self.steps:
            raise StateError(
                f"steps must be from {oldest} to {self.steps}, but is {steps!r}. It counts the "
                "batches trained on since this loader was created or its state was loaded."
            )
        return self.history[steps - oldest]

    def position_after(self, steps: int) -> "Pass":
        cursor, history = self.cursor_after(steps), self.history.copy()
        for _ in range(self.steps - steps):
            history.pop()
        return Pass(cursor, cursor, steps, history)

    def position_at(self, cursor: Cursor) -> "Pass":
        """A position at `cursor` that keeps this pass's step count and history."""
        return Pass(cursor, cursor, self.steps, self.history.copy())


class PassTracker:
    """Gives each new pass its start, and knows which pass the loader's state follows.

    A pass starts in the next unused epoch, or at the position that was last set. The state follows
    the pass that is running as a loop. If a second iterator is read inside that loop, the state
    follows the second iterator only until it is dropped or the loop reads its next batch.
    """

    followed: Pass
    """The pass, or the position that was set, that the loader's state follows."""
    set_position: Pass | None
    """The position that was last set or loaded, until training has moved on from it."""
    _start: Cursor | None
    """Where the next pass begins, if not in the next unused epoch."""
    _open: set[Pass]
    _resumed: Pass | None
    """The pass that began in the middle of an epoch, until it has finished that epoch."""
    _saved: Pass | None
    """The pass that was followed at the last save. `_saved_at` is the `clock` of that save."""
    _next_epoch: int
    """The epoch after the last one that a closed pass used. A look inside a loop is not counted."""
    _next_look_epoch: int
    """The epoch after the last one that any pass used, including looks."""
    _is_ambiguous: bool
    """Whether the pass that was followed before `followed` may be the one that is training."""

    def __init__(self, start_epoch: int, repeat: int | None) -> None:
        self.repeat = repeat
        self.clock = 0
        """A logical clock. It ticks at each step of a tracked pass, and in `continue_from`."""
        self.training: list[Pass] = []
        """While a callback counts steps: the pass being trained on, then the passes begun since."""
        self.has_one_reader = False
        """Whether the trainer reads one pass at a time, so any pass begun meanwhile is a look."""
        self.expects_callback = False
        """Whether a callback exists that will rewind to `set_position` when training starts."""
        self.restore(Cursor.start_of(start_epoch))
        if not start_epoch:
            self.set_position = None

    def __getstate__(self) -> dict[str, object]:
        """A copy has none of the original's iterators."""
        with lock:
            followed = self.followed.position_at(self.followed.cursor)
            state = {"followed": followed, "_next_epoch": self._unused_epoch(), "training": []}
            return vars(self) | state | {"_open": set(), "_resumed": None, "_saved": None}

    # Setting the position.

    def restore(self, cursor: Cursor) -> None:
        self.move_to(Pass(cursor, cursor, 0, deque([cursor], MAX_HISTORY)))

    def rewind(self, steps: int) -> None:
        with lock:
            self.move_to(self.followed.position_after(steps))

    def move_to(self, position: Pass) -> None:
        """Make the next pass start at `position`. Open iterators keep working, but untracked."""
        with lock:
            self.set_position = position
            if self.training:
                self.training = [position]
            self.continue_from(position, position.cursor)

    def continue_from(self, position: Pass, start: Cursor) -> None:
        with lock:
            self._open, self._resumed, self._saved = set(), None, None
            self._ignored_until = self.clock = self.clock + 1
            self._next_epoch = self._next_look_epoch = self._saved_at = 0
            self._set_start(position, start)

    def set_epoch(self, epoch: int) -> None:
        with lock:
            last_set = self.set_position
            is_unused = not self._was_trained_to_end(self.followed)
            if self._start is None and last_set and last_set.cursor.epoch == epoch and is_unused:
                # No training has used the position that was set in this epoch. Return to that
                # position, because starting the epoch over would repeat samples.
                self._set_start(self.followed.position_at(last_set.cursor), last_set.cursor)
            if self._start is not None and epoch == self._start.epoch:
                # Keep the set position, because starting its epoch over would repeat samples.
                # If that position is the end of the epoch, the next pass is empty.
                self._epoch_is_pinned = True
                self.set_position = last_set or self.followed.position_at(self._start)
            elif self._start is None or epoch != self.epoch:
                self.set_position = self.followed.position_at(Cursor.start_of(epoch))
                self._set_start(self.set_position, self.set_position.cursor)

    def _set_start(self, position: Pass, start: Cursor) -> None:
        self._follow(position)
        self._start = start
        self._epoch_is_pinned = False

    # Reading the position.

    @property
    def epoch(self) -> int:
        """The epoch that the next pass starts in."""
        start = self.next_start()
        return start.epoch + (start.ended and not start.ends_pass(self.repeat))

    @property
    def requested_start(self) -> Cursor | None:
        """The position that was set and that no training has used yet."""
        return self.set_position.cursor if self.set_position else self._start

    @property
    def open_loop(self) -> Pass | None:
        with lock:
            passes = (self.followed, *self._open)
            return next((each for each in passes if each.is_loop and each.is_open), None)

    def next_start(self) -> Cursor:
        with lock:
            if (start := self._start) is None:
                if self._was_set_position_skipped():
                    return self.followed.start
                return Cursor.start_of(self._unused_epoch())
            if start.ends_pass(self.repeat) and not self._epoch_is_pinned:
                return Cursor.start_of(start.epoch + 1)
            return start

    def _was_set_position_skipped(self) -> bool:
        """Whether the pass from the set position was dropped before a callback counted a step."""
        last = self.followed
        is_dropped = last.has_set_start and not (last.is_open or last.is_finished)
        return bool(self.training) and is_dropped and not last.trained

    def _unused_epoch(self) -> int:
        # An epoch that only a look inside a loop has read is reused once that loop has closed.
        # Until then, a new pass is probably another look, which must get an epoch of its own.
        after_looks = self._next_look_epoch if self.followed.is_open else 0
        in_use = max(each.cursor.epoch for each in (self.followed, *self._open))
        return max(self._next_epoch, after_looks, in_use + 1)

    def cursor_to_save(self, steps: int | None) -> Cursor:
        with lock:
            followed = self._saved = self.followed
            self._saved_at = self.clock
            if self._is_ambiguous:
                warn(
                    "A loop over this loader has ended while an older iterator is in use. The "
                    "state follows the older one. If that one is not for training, give it a "
                    "loader of its own."
                )
            return followed.cursor if steps is None else followed.cursor_after(steps)

    # The life of a pass.

    def begin(self, created_at: int) -> Pass:
        """Start a pass, for an iterator that was created when `clock` was `created_at`."""
        with lock:
            may_be_trained_on = self._prepare_for_trainer()
            start, followed = self.next_start(), self.followed
            new = followed.position_at(start)
            new.is_open, new.last_active, new.repeat = True, created_at, self.repeat
            new.has_set_start = self._start is not None or self._was_set_position_skipped()
            if new.has_set_start:
                new.outer = self.open_loop
                self._open.clear()
                self._next_epoch = self._next_look_epoch = 0
                self._resumed = new if start.used and not start.ended else self._resumed
            else:
                new.outer = followed if followed.is_open else None
                is_used_up = self._was_trained_to_end(followed)
                self.set_position = None if is_used_up else self.set_position
            self._start, self._epoch_is_pinned = None, False
            self._open.add(new)
            if may_be_trained_on:
                self.training.append(new)
            if not followed.is_running or created_at == self.clock:
                self._follow(new)
            return new

    def _prepare_for_trainer(self) -> bool:
        """Return whether the trainer may be the reader of the pass that is about to begin.

        If the trainer is certain to be the reader, also make the pass start where training left
        off, even if a look has moved the loader since.
        """
        if not (self.training and self.has_one_reader):
            return bool(self.training)
        if (last := self.training[-1]).is_open:
            return False
        start = self._start or Cursor.start_of(last.cursor.epoch + 1)
        self.continue_from(last.position_at(last.cursor), start)
        return True

    def advance(self, current: Pass, cursor: Cursor, is_delivered: bool) -> None:
        """Record a step. `is_delivered` is False if the step's only sample was bad and skipped."""
        with lock:
            is_tracked = current.last_active >= self._ignored_until or current in self._open
            is_in_a_row = current.last_active == self.clock
            other = self.followed
            outlasts_look = other.outer is current and other.delivered < min(2, current.delivered)
            if is_tracked and (current.is_loop or is_in_a_row or outlasts_look or other is current):
                self._follow(current)
                self._is_ambiguous = other.is_finished and other.delivered > current.delivered > 0
                self._check_saved_state(current)
            current.cursor, current.is_finished = cursor, cursor.ends_pass(current.repeat)
            if is_delivered:
                current.is_loop |= current.delivered > 0 and (is_in_a_row or other is current)
                current.delivered += 1
                current.steps += 1
                current.history.append(cursor)
            if is_tracked:
                current.last_active = self.clock = self.clock + 1
                self._next_look_epoch = max(self._next_look_epoch, cursor.epoch + 1)
            if current is self.followed:
                self._warn_if_resume_is_dropped(current)

    def end(self, current: Pass, is_interrupted: bool) -> None:
        """Close a pass.

        `is_interrupted` means that the pass failed for a reason other than bad data. If it was the
        followed pass, the next pass continues from where it failed.
        """
        with lock:
            current.is_open = False
            outer, current.outer = current.outer, None
            if current is self.followed and outer and self._was_look_inside(current, outer):
                if current.has_set_start:
                    self._set_start(outer, current.start)
                self._follow(outer)
                self._is_ambiguous = current.delivered > 1
                if current in self.training and not current.trained:
                    self.training.remove(current)
            elif current is self.followed and is_interrupted:
                self.continue_from(current.position_at(current.cursor), current.cursor)
            elif current in self._open:
                self._next_epoch = max(self._next_epoch, current.cursor.epoch + 1)
            self._open.discard(current)
            if self._was_look_between_passes(current):
                # A pass that began during the look was kept out of `training` only by the look.
                self.training[-1:] = [each for each in self._open if each.outer is current][:1]

    def confirm_training(self) -> None:
        """A callback has counted a step, so the position that was set is used up."""
        self.set_position = self._resumed = None

    def _follow(self, followed: Pass) -> None:
        self.followed, self._is_ambiguous = followed, False

    def _check_saved_state(self, current: Pass) -> None:
        saved, self._saved = self._saved, None
        if saved is None or saved is current or self._saved_at <= current.last_active:
            return
        if not (current.delivered and saved.delivered):
            return
        message = (
            "state_dict() was called after another iterator was used inside this loop, so the "
            "state holds that iterator's position. Save it again. To look at a batch use "
            "loader.peek(), and for a second stream of batches make a second loader."
        )
        if current.is_loop or not saved.is_finished:
            raise StateError(message)
        # Only warn: `current` has never delivered two batches in a row, so it may not be the
        # training loop, and the saved state may be right.
        warn(message)

    def _warn_if_resume_is_dropped(self, current: Pass) -> None:
        if (resumed := self._resumed) is None:
            return
        if resumed is current:
            self._resumed = None if current.cursor.ended else resumed
        elif self.expects_callback and self.set_position and current.delivered <= MAX_READ_AHEAD:
            return  # Probably Keras's look before training, which the callback will undo.
        elif not resumed.is_open or current.delivered > resumed.delivered:
            self._resumed = None
            warn(
                f"The rest of epoch {resumed.start.epoch}, which was being resumed, is dropped: "
                f"its iterator was left after {resumed.delivered} batch(es), and each new iterator "
                "starts a new epoch. To look at a batch, use loader.peek(). With Keras or "
                "MindSpore, add the LoaderState callback."
            )

    # Recognising looks.

    @property
    def has_look_used_an_epoch(self) -> bool:
        """Whether the last pass was a look that no callback will undo."""
        return self._is_look_at_one_batch(self.followed) and not self.training

    @staticmethod
    def _is_look_at_one_batch(current: Pass) -> bool:
        return current.delivered == 1 and not current.is_finished

    @staticmethod
    def _was_trained_to_end(current: Pass) -> bool:
        """A finished pass of one batch may have been a look at the epoch's last batch."""
        return current.is_finished and current.delivered > 1

    @staticmethod
    def _was_look_inside(inner: Pass, outer: Pass) -> bool:
        """Whether a dropped pass was a look from inside `outer`, and not a loop after it."""
        most = 1 if outer.is_finished or inner.has_set_start else outer.delivered
        return outer.is_open and not inner.is_finished and inner.delivered <= most

    def _was_look_between_passes(self, current: Pass) -> bool:
        """Whether a dropped pass was taken for the trainer's only because the last one had closed.

        A pipeline that read its last pass to the end does not leave the next one after one batch.
        """
        if not (self.has_one_reader and self.training[1:] and self.training[-1] is current):
            return False
        is_look = self._is_look_at_one_batch(current) and not current.has_failed
        return is_look and self._was_trained_to_end(self.training[-2])
