"""Noticing that a loader is used inside a worker process of a PyTorch DataLoader."""

import sys

from feedline._distributed.ranks import Ranks, find_ranks
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError


def dataloader_workers() -> int:
    """The number of workers of the DataLoader that this process works for, or else 0."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return worker.num_workers if worker else 0


def check_use_in_worker(
    world_size: int,
    framework_ranks: Ranks | None,
    *,
    is_made_in_worker: bool,
    has_sampler: bool,
    has_own_epoch: bool,
) -> None:
    """Refuse a loader that would give each worker the same samples. Warn if epochs may repeat."""
    workers, job = dataloader_workers(), find_ranks(None, None, framework_ranks)
    counts_workers = world_size % workers == 0 and world_size != job.world_size
    is_sharded_by_worker = is_made_in_worker and (counts_workers or has_sampler)
    remedy = "Iterate over the loader directly, or pass num_workers=0: it is already parallel."
    if workers > 1 and not is_sharded_by_worker:
        raise RecipeError(
            f"This loader runs in each of a DataLoader's {workers} workers, so every sample would "
            f"come {workers} times, and every epoch would be the same. {remedy} Or create the "
            "loader in each worker, with a rank and world_size that count all processes' workers."
        )
    if not has_own_epoch:
        warn(
            "This loader runs in a DataLoader's worker, which forgets its progress after each "
            f"pass, so every epoch may be the same. Call set_epoch() before each pass. {remedy}"
        )
