"""Finding this process's rank and the world size, in the job and on its node."""

import functools
import math
import sys
from typing import NamedTuple

from feedline._distributed.launchers import Launch, count_cores, find_launches, read_number
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError


class Ranks(NamedTuple):
    rank: int
    world_size: int


def torch_ranks() -> Ranks | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    return None


def jax_ranks() -> Ranks | None:
    """Call this only if JAX is the trainer's framework, because it starts JAX's back end."""
    jax = sys.modules["jax"]
    return Ranks(jax.process_index(), jax.process_count()) if jax.process_count() > 1 else None


def find_ranks(rank: int | None, world_size: int | None, framework: Ranks | None) -> Ranks:
    """Fill in a missing `rank` or `world_size` from the framework, or else from the launcher."""
    if rank is None or world_size is None:
        found = framework or _launcher_ranks(announce=world_size is None)
        if found is None and world_size not in (None, 1):
            raise RecipeError(f"world_size={world_size} needs a rank too. Pass rank=.")
        found = found or Ranks(0, 1)
        world_size = found.world_size if world_size is None else world_size
        if rank is None:
            rank = 0 if world_size == 1 else found.rank
    if not 0 <= rank < world_size:
        raise RecipeError(
            f"rank must be from 0 to world_size - 1, but is {rank} with world_size={world_size}."
        )
    return Ranks(rank, world_size)


def node_ranks(ranks: Ranks) -> Ranks:
    """This process's local rank, and the number of ranks that share its CPU cores."""
    launches = find_launches()
    local = [launch for launch in launches if launch.local_rank is not None]
    group = torch_ranks()
    if not local and not group:
        return Ranks(0, 1)
    # A loader may shard over only some of the processes, so use its `ranks` only if neither PyTorch
    # nor a launcher gives the world size.
    rank, world_size = group or ranks
    if not group and local[0].world_size:
        rank, world_size = local[0].rank or local[0].local_rank or 0, local[0].world_size
    local_rank = local[0].local_rank if local else None

    if outer := next((launch for launch in local if launch.local_size), None):
        # Each of this launcher's processes may have started several ranks, as mp.spawn does.
        children = max(1, world_size // (outer.world_size or world_size))
        if outer is local[0]:
            local_rank = (local_rank or 0) * children + rank % children
        return Ranks(local_rank or 0, children * _processes_sharing_cores(outer))
    local_size = _estimate_local_size(Ranks(rank, world_size), local_rank)
    return Ranks(rank % local_size if local_rank is None else local_rank, local_size)


def _launcher_ranks(announce: bool) -> Ranks | None:
    for launch in find_launches():
        if launch.rank is not None and launch.world_size is not None:
            if announce and launch.is_slurm and launch.world_size > 1:
                _announce_slurm_once(launch.rank, launch.world_size)
            return Ranks(launch.rank, launch.world_size)
    return None


@functools.cache
def _announce_slurm_once(rank: int, world_size: int) -> None:
    warn(
        f"Slurm started this process as task {rank} of {world_size}, so it reads 1/{world_size} of "
        "each epoch. If the tasks are separate runs, pass world_size=1. To confirm the sharding, "
        "pass rank= and world_size=, or start the process group first."
    )


def _processes_sharing_cores(launch: Launch) -> int:
    """How many of the launcher's processes share this process's cores.

    That is all of them on this node, unless the launcher bound each to a subset of the cores.
    """
    processes, own_cores = launch.local_size or 1, count_cores(0)
    if not launch.cores or not own_cores:
        return processes
    return min(processes, math.ceil(processes * own_cores / launch.cores))


def _estimate_local_size(world: Ranks, local_rank: int | None) -> int:
    """Estimate the number of ranks on this node, assuming that every node has the same number."""
    if nodes := read_number("NNODES"):
        return max(1, world.world_size // nodes)
    # The ranks per node must divide both the world size and the global rank of the node's first
    # process.
    most = math.gcd(world.world_size, 0 if local_rank is None else world.rank - local_rank)
    cuda = sys.modules.get("torch.cuda")
    gpus: int = cuda.device_count() if cuda else 0
    return min(world.world_size, max(min(most, gpus or most), (local_rank or 0) + 1))
