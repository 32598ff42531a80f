"""Making the batch that PyTorch's DataLoader would make."""

from dataclasses import dataclass
from typing import Any

import torch

from feedline._batch.collate import SKIPPED, Collator
from feedline._sampling.schedule import Step
from feedline._transport.unpacking import ReceivedBatch
from feedline.torch._data_loader.routes import Route


@dataclass(frozen=True, kw_only=True)
class RouteCollator(Collator):
    route: Route
    pinning_gpu: int | None
    """The trainer's GPU, if batches are to be pinned."""

    @property
    def is_slow(self) -> bool:
        """A script's own functions run on the trainer's thread.

        They may draw from the global generators, and another thread would race with the trainer
        for the draws, so that no seed would make the run repeatable.
        """
        return self.pinning_gpu is not None and not (self.collate_fn or self.route.calls_script)

    def __call__(self, step: Step, reply: ReceivedBatch) -> Any:
        rows = self._unstacked_batch(step, reply.finished())
        if not len(rows.ids):
            return SKIPPED
        if self.collate_fn is None:
            batch = self.route.default_collate(rows)
        else:
            samples = self.route.samples(rows, copy=self.unbatched)
            batch = self.collate_fn(samples[0] if self.unbatched else samples)
        if self.pinning_gpu is None:
            return batch
        with torch.cuda.device(self.pinning_gpu):
            return _pin_memory(batch)


def _pin_memory(batch: Any) -> Any:
    """Pin tensors, and objects that have `pin_memory()`. Uses a private PyTorch API."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)  # type: ignore[no-untyped-call]
