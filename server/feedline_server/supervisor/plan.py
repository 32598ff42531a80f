"""Which GPUs get a process, and each process's share of the server's threads and memory."""

import re

from msgspec.structs import replace

from feedline_loader.cores import available_cores
from feedline_loader.engines import cuda_driver
from feedline_protocol.errors import ServerError
from feedline_server.options import ByteSize, ServerOptions

# --entry-points and --disk-cache are not here, because the processes share those files.
_MEMORY_OPTIONS = ("cache", "read_memory", "decode_memory", "share_window", "shared_memory")


def find_gpus(device: str) -> dict[int, str] | None:
    """The UUID of each GPU by its index, or None unless `device` is a list of GPUs or "all".

    The result is empty for a list such as "auto:0,1" on a machine that has no usable GPU.
    """
    if not (parsed := re.fullmatch(r"(auto|gpu):(all|\d+(?:,\d+)+)", device)):
        return None
    kind, listed = parsed.groups()
    try:
        count = cuda_driver.count_gpus()
        indices = list(range(count) if listed == "all" else map(int, listed.split(",")))
        if kind == "gpu" and max(indices) >= count:
            raise ServerError(f"the driver reports {count} GPUs, numbered from 0")
        return {index: cuda_driver.Gpu(index).uuid for index in sorted(i % count for i in indices)}
    except ServerError as error:
        if kind == "auto":
            return {}
        raise ServerError(
            f"--device {device} cannot be used: {error}. Fix that, or use --device cpu."
        ) from None


def index_of_gpu(uuid: str | None) -> int | None:
    """None if this process does not see that GPU."""
    gpus = find_gpus("auto:all") if uuid else None
    return next((index for index, other in (gpus or {}).items() if other == uuid), None)


def gpu_of(options: ServerOptions) -> str | None:
    """The UUID of the GPU that the options select. None if they select the CPU or several GPUs."""
    kind, index = cuda_driver.parse_gpu(options.device) or (None, 0)
    if kind is None or (kind == "auto" and options.engine == "tuned"):
        return None
    gpus = find_gpus("auto:all")
    return gpus[index % len(gpus)] if gpus else None


def options_for(options: ServerOptions, gpu: int, processes: int) -> ServerOptions:
    """The options of one GPU's process."""
    memory = {name: ByteSize(-(-getattr(options, name) // processes)) for name in _MEMORY_OPTIONS}
    return replace(
        options,
        device=f"{options.device.partition(':')[0]}:{gpu}",
        threads=max(1, (options.threads or available_cores()) // processes),
        metrics="",
        first_gpu_port=0,
        **memory,
    )
