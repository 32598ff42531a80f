"""Choosing an engine from the server's options and the hardware."""

import glob
import importlib.util
import os
from typing import Literal

from feedline_loader.engines.base import Engine
from feedline_loader.engines.check.fallbacks import check_config
from feedline_loader.engines.cuda_driver import count_gpus, parse_gpu
from feedline_loader.engines.dali.engine import DaliEngine
from feedline_loader.engines.dali.pipelines import DeviceConfig
from feedline_loader.engines.decode_memory import DEFAULT_DECODE_MEMORY
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_protocol.errors import ServerError

CpuEngine = Literal["auto", "tuned", "dali"]

_GPU_DEVICES = "/dev/nvidia[0-9]*"
_PARSERS = ("images._headers", "images._splice", "storage._read")
_BUILD_ADVICE = "install a C compiler, then reinstall Feedline"


def choose_engine(
    device: str,
    cpu_engine: CpuEngine,
    threads: int,
    hw_decoder_load: float = DeviceConfig.hw_decoder_load,
    cache: int = 0,
    store: EntryPointStore | None = None,
    decode_memory: int = DEFAULT_DECODE_MEMORY,
) -> tuple[Engine, str]:
    """The engine, and why it was chosen. Its `warnings` name each fallback and ignored option.

    `device="auto:N"` means GPU number N modulo the GPU count, or the CPU if no GPU is usable.
    `cache` is the size of the tuned CPU engine's image cache, in bytes.
    """
    warnings: list[str] = []
    engine: Engine
    gpu_config, reason = _choose_gpu(device, cpu_engine, threads, hw_decoder_load, warnings)
    if gpu_config:
        _warn_of_missing_parsers(warnings)
        engine = DaliEngine(gpu_config, store, decode_memory)
    elif why_dali := _why_dali_on_cpu(cpu_engine, warnings):
        engine = DaliEngine(DeviceConfig(threads), store, decode_memory)
        reason += f"; {why_dali}"
    else:
        # Imported here because the module needs the C extensions.
        from feedline_loader.engines.cpu.engine import TunedEngine

        engine = TunedEngine(threads, cache, store, decode_memory)
    if cache and engine.cache is None:
        warnings.append(
            f"--cache is ignored, because the {engine.name} engine has no cache. Drop the option, "
            "or use the tuned CPU engine (--device cpu)."
        )
    if hw_decoder_load != DeviceConfig.hw_decoder_load and not gpu_config:
        warnings.append("--hw-decoder-load is ignored: only a GPU has a hardware decoder")
    engine.warnings += tuple(warnings)
    return engine, reason


def _choose_gpu(
    device: str, cpu_engine: CpuEngine, threads: int, hw_decoder_load: float, warnings: list[str]
) -> tuple[DeviceConfig | None, str]:
    """The settings that passed the start-up check, or None for the CPU, and the reason."""
    # A list of GPUs never gets here: the server's supervisor gives each process one of them.
    kind, index = parse_gpu(device) or (None, 0)
    if kind is None and device != "cpu":
        raise ServerError(
            f"The device must be auto, cpu, gpu, gpu:N, gpu:N,M or gpu:all, but is {device!r}."
        )
    if kind is None or (kind == "auto" and cpu_engine == "tuned"):
        return None, "the CPU was asked for"
    count = 0
    try:
        count = count_gpus()
        if kind == "gpu" and index >= count:
            raise ServerError(f"the driver reports {count} GPUs, numbered from 0")
        config, fallbacks = check_config(DeviceConfig(threads, index % count, hw_decoder_load))
    except ServerError as error:
        if kind == "gpu":
            raise ServerError(
                f"--device {device} cannot be used: {error}. Fix that, or use --device cpu."
            ) from None
        if count or _has_gpu_device():
            warnings.append(f"Running on the CPU, though this machine has a GPU: {error}")
        return None, f"no GPU is usable: {error}"
    warnings += fallbacks
    if cpu_engine == "tuned":
        warnings.append(f"--engine tuned is ignored, because --device {device} asks for a GPU")
    return config, "a GPU is usable"


def _has_gpu_device() -> bool:
    """Whether this process may use a GPU's device file. Works even if libcuda is missing."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # A Slurm job without GPUs sees the node's device files, but may not open them.
    return not is_hidden and any(os.access(path, os.W_OK) for path in glob.glob(_GPU_DEVICES))


def _why_dali_on_cpu(kind: CpuEngine, warnings: list[str]) -> str | None:
    """Why the CPU must run the DALI engine, or None if it can run the tuned engine."""
    if kind != "dali" and not (_is_built("engines.cpu._kernel") and _is_built("images._splice")):
        cause = f"the C kernel is not built: {_BUILD_ADVICE}"
        if kind == "tuned":
            raise ServerError(f"--engine tuned cannot be used, because {cause}.")
        warnings.append(f"Using the slower DALI engine on the CPU, because {cause}")
        return cause
    _warn_of_missing_parsers(warnings)
    return "the DALI engine was asked for" if kind == "dali" else None


def _warn_of_missing_parsers(warnings: list[str]) -> None:
    if not all(map(_is_built, _PARSERS)):
        warnings.append(
            "Reading and decoding more slowly, and not scanning JPEGs for damage, because the C "
            f"extensions are not built: {_BUILD_ADVICE}"
        )


def _is_built(extension: str) -> bool:
    return importlib.util.find_spec(f"feedline_loader.{extension}") is not None
