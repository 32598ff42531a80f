"""Making a server's worker look like a DataLoader's worker to the data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Workers:
    """What a data set expects of its workers if `num_workers` is not 0."""

    init_fn: Callable[[int], None] | None

    def start(self, dataset: Any) -> None:
        """Runs in each worker. All are number 0 of 1, since any of them may get any sample."""
        # `get_worker_info` returns this private variable of PyTorch.
        from torch.utils.data._utils import worker

        seed = torch.initial_seed()
        worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)
        if self.init_fn is not None:
            self.init_fn(0)
