"""Choosing an engine from the server's options and the hardware, with one engine per GPU."""

import ctypes
import glob
import importlib.util
import logging
import os
import re
from typing import Literal

import numpy as np

from feedline_loader.engines.base import Engine, EngineFailure
from feedline_loader.engines.dali.engine import DaliEngine
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool
from feedline_loader.engines.decode_memory import DEFAULT_DECODE_MEMORY
from feedline_loader.engines.multi import MultiEngine
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_protocol.errors import ServerError

CpuEngine = Literal["auto", "tuned", "dali"]

_GPU_DEVICES = "/dev/nvidia[0-9]*"
_PARSERS = ("images._headers", "images._splice", "storage._read")
_BUILD_ADVICE = "install a C compiler, then reinstall Feedline"

_log = logging.getLogger(__name__)


def choose_engine(
    device: str,
    cpu_engine: CpuEngine,
    threads: int,
    hw_decoder_load: float = 0.65,
    cache: int = 0,
    store: EntryPointStore | None = None,
    decode_memory: int = DEFAULT_DECODE_MEMORY,
) -> tuple[Engine, str]:
    """The engine, and why it was chosen. Logs a warning for each fallback.

    `device="auto:N"` means GPU number N modulo the GPU count, or the CPU if no GPU is usable.
    `cache` is the size of the tuned CPU engine's image cache, in bytes.
    """

    def on_cpu(reason: str) -> tuple[Engine, str]:
        is_tuned, reason = _choose_cpu_engine(cpu_engine, reason)
        if not is_tuned:
            return DaliEngine(DeviceConfig(threads), store, decode_memory), reason
        # Imported here because the module needs the C extensions.
        from feedline_loader.engines.cpu.engine import TunedEngine

        return TunedEngine(threads, cache, store, decode_memory), reason

    parsed = re.fullmatch(r"cpu|(auto|gpu)(?::(\d+(?:,\d+)*))?", device)
    if parsed is None:
        raise ServerError(
            f"The device must be auto, cpu, gpu, gpu:N or gpu:N,M, but is {device!r}."
        )
    kind, indices = parsed[1], sorted({int(index) for index in (parsed[2] or "0").split(",")})
    if kind is None or (kind == "auto" and cpu_engine == "tuned"):
        return on_cpu("the CPU was asked for")
    count = 0
    try:
        count = count_gpus()
        if kind == "gpu" and indices[-1] >= count:
            raise ServerError(f"the driver reports {count} GPUs, numbered from 0")
        threads_per_gpu = max(1, threads // len(indices))
        configs = [DeviceConfig(threads_per_gpu, i % count, hw_decoder_load) for i in indices]
        for config in configs:
            _check_dali_runs(config)
    except ServerError as error:
        if kind == "gpu":
            raise ServerError(
                f"--device {device} cannot be used: {error}. Fix that, or use --device cpu."
            ) from None
        if count or _has_gpu_device():
            _log.warning("Running on the CPU, though this machine has a GPU: %s", error)
        return on_cpu(f"no GPU is usable: {error}")
    if cpu_engine == "tuned":
        _log.warning("--engine tuned is ignored, because --device %s asks for a GPU", device)
    _warn_of_missing_parsers()
    engines = [DaliEngine(config, store, decode_memory) for config in configs]
    return MultiEngine(engines) if len(engines) > 1 else engines[0], "a GPU is usable"


def count_gpus() -> int:
    """Return the number of GPUs. If there are none, raise a ServerError that says why."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ServerError("no NVIDIA driver (libcuda.so.1) is installed") from None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        raise ServerError(f"the NVIDIA driver reports no GPU (CUDA status {status})")
    return count.value


def _has_gpu_device() -> bool:
    """Whether this process may use a GPU's device file. Works even if libcuda is missing."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # A Slurm job without GPUs sees the node's device files, but may not open them.
    return not is_hidden and any(os.access(path, os.W_OK) for path in glob.glob(_GPU_DEVICES))


def _check_dali_runs(config: DeviceConfig) -> None:
    inputs = {"values": np.zeros((1, 1), np.uint8)}
    try:
        PipelinePool(config).run(lambda nodes: [(nodes["values"].gpu() + 1).cpu()], inputs)
    except (RuntimeError, EngineFailure) as error:
        raise ServerError(
            f"DALI cannot run on the GPU ({error}); for a driver older than CUDA 13, install the "
            "'server-cuda12' extra in place of 'server'"
        ) from None


def _choose_cpu_engine(kind: CpuEngine, reason: str) -> tuple[bool, str]:
    """Whether to use the tuned engine, and why."""
    if kind != "dali" and not (_is_built("engines.cpu._kernel") and _is_built("images._splice")):
        cause = f"the C kernel is not built: {_BUILD_ADVICE}"
        if kind == "tuned":
            raise ServerError(f"--engine tuned cannot be used, because {cause}.")
        _log.warning("Using the slower DALI engine on the CPU, because %s", cause)
        return False, f"{reason}; {cause}"
    _warn_of_missing_parsers()
    if kind == "dali":
        return False, f"{reason}; the DALI engine was asked for"
    return True, reason


def _warn_of_missing_parsers() -> None:
    if not all(map(_is_built, _PARSERS)):
        _log.warning(
            "Reading and decoding more slowly, and not scanning JPEGs for damage, because the C "
            "extensions are not built: %s",
            _BUILD_ADVICE,
        )


def _is_built(extension: str) -> bool:
    return importlib.util.find_spec(f"feedline_loader.{extension}") is not None
