"""Counting the batches that a trainer has trained on, when its framework reads ahead.

A run is one call of the trainer, such as Keras's `fit`. A pass is one iteration over the loader.
A look is a pass that only inspects data and is not trained on.
"""

from collections.abc import Callable

from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import Pass, PassTracker, lock


class TrainingProgress:
    """The part of the Keras, MindSpore and Lightning callbacks that needs no framework.

    A callback calls `start`, then `count` after each step, then `stop`. Each step is matched with
    the oldest delivered batch that is not yet trained on. Batches that were only inspected, as by
    `next(iter(loader))`, are not counted.
    """

    def __init__(self, tracker: PassTracker) -> None:
        self._tracker = tracker
        self.epoch = -1
        """The trainer's own number for the last epoch that it began. The callback updates it."""
        self._stopped_at: Pass | None = None

    @property
    def is_active(self) -> bool:
        return bool(self._tracker.training)

    @property
    def steps(self) -> int:
        """The loader's step count after the last batch that was trained on."""
        with lock:
            current = self._tracker.training[0]
            return current.steps - current.untrained

    @property
    def cursor(self) -> Cursor:
        with lock:
            current = self._tracker.training[0]
            return current.cursor_after(self.steps) if current.trained else current.start

    def start(self, epoch: int, start_of_epoch: Callable[[], Cursor]) -> None:
        """Begin a run at the trainer's `epoch`, undoing any looks. Call it before the first read.

        The run begins at the first of these positions that applies:

        1. The position that the user set or loaded.
        2. Where the previous run stopped, if `epoch` is 0, the epoch after that run's last epoch,
           or an epoch that the previous run left unfinished.
        3. `start_of_epoch()`.
        """
        tracker = self._tracker
        last_set = tracker.set_position
        self.stop()  # A run that raised an error was never stopped.
        position = last_set or self._continued_position(epoch)
        position = position or tracker.followed.position_at(start_of_epoch())
        with lock:
            tracker.continue_from(position, position.cursor)
            tracker.training, self.epoch = [position], epoch

    def join(self) -> None:
        """Begin a run without moving the loader.

        Replaces `start` for a trainer that sets the epoch itself and may have read a batch already.
        """
        with lock:
            followed = self._tracker.followed
            position = followed if followed.is_open else followed.position_at(followed.cursor)
            self._tracker.training = [position]

    def count(self, steps: int) -> None:
        """Record that `steps` more batches were trained on, but no more than were delivered."""
        with lock:
            passes = self._tracker.training
            while passes:
                current = passes[0]
                counted = min(steps, current.untrained)
                current.trained += counted
                steps -= counted
                if not steps or len(passes) == 1:
                    break
                is_in_order = self._tracker.has_one_reader
                del passes[: 1 if is_in_order else passes.index(_next_trained(passes[1:]))]
            self._tracker.confirm_training()

    def stop(self) -> None:
        """End the run. The next pass begins after the last batch that was trained on."""
        with lock:
            if self.is_active:
                self._stopped_at = position = self._trained_position()
                self._tracker.training, self._tracker.has_one_reader = [], False
                self._tracker.continue_from(
                    position, (self._tracker.set_position or position).cursor
                )

    def _trained_position(self) -> Pass:
        return self._tracker.training[0].position_after(self.steps).position_at(self.cursor)

    def _continued_position(self, epoch: int) -> Pass | None:
        position = self._stopped_at
        if position is None or epoch in (0, self.epoch + 1):
            return position
        return position if epoch == self.epoch and not position.cursor.ended else None


def _next_trained(passes: list[Pass]) -> Pass:
    """Guess which pass the trainer read next, when the others may be looks.

    Picks the first finished pass, or else the newest open pass, or else the newest pass.
    """
    finished = [each for each in passes if each.is_finished]
    return finished[0] if finished else ([each for each in passes if each.is_open] or passes)[-1]
