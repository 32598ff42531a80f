"""What a loader must hold for the Keras callback."""

import feedline
from feedline._checkpoint.cursor import Cursor
from feedline._keras.progress import KerasProgress


class KerasLoader(feedline.Loader):
    _training: KerasProgress
    _read_ahead_steps = 32  # Keras and tf.data prefetch, and not equally far on all ranks.
    batches_per_step = 1
    epoch_start: tuple[int, int] | None = None
    """The last epoch that Keras began, and the optimizer's step count at the start of it."""

    @property
    def steps_per_pass(self) -> int | None:
        return self._start().schedule.remaining_steps(Cursor.start_of(0))

    def _reset_process_state(self) -> None:
        super()._reset_process_state()
        self._training = KerasProgress(self._tracker)
