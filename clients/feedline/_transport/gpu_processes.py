"""Choosing among the processes of a server that runs one for each GPU."""

from collections.abc import Sequence

from feedline._distributed.ranks import Ranks
from feedline_protocol.messages import GpuProcess


def choose_processes(
    processes: Sequence[GpuProcess], preferred_gpu: str | None, node: Ranks
) -> Sequence[GpuProcess]:
    """The process on the trainer's GPU, or else this local rank's share of the processes."""
    if own := [process for process in processes if process.gpu_uuid == preferred_gpu]:
        return own
    step = min(len(processes), max(node.world_size, node.rank + 1))
    return processes[node.rank % step :: step]


def address_of(process: GpuProcess, server_address: str) -> str:
    """Built from the server's address, since only the client knows how it reaches that host."""
    if server_address.startswith("ipc://"):
        return server_address + process.path_suffix
    return f"{server_address.rpartition(':')[0]}:{process.port}"
