"""Checks of the installation: packages, the driver, the engine, shared memory and the cache."""

import ctypes
import errno
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import zmq

import feedline_loader
from feedline_loader.child_process import ChildFailed, call_in_child
from feedline_loader.cores import available_cores
from feedline_loader.engines import cuda_driver
from feedline_protocol.errors import FeedlineError, ServerError
from feedline_server.cli.common import terminal
from feedline_server.cli.config import read_settings
from feedline_server.cli.doctor.finding import Finding, has_problem
from feedline_server.options import default_cache_dir
from feedline_server.shared_memory.memfd import probe_memfd

_LIBRARIES = {
    "numpy": "numpy", "pyzmq": "zmq", "msgspec": "msgspec", "pillow": "PIL", "psutil": "psutil",
    "simplejpeg": "simplejpeg", "crc32c": "crc32c", "platformdirs": "platformdirs",
    "protobuf": "google.protobuf", "xxhash": "xxhash", "pyyaml": "yaml", "tifffile": "tifffile",
    "imagecodecs": "imagecodecs",
}  # fmt: skip
_DALI_WHEELS = ("nvidia-dali-cuda130", "nvidia-dali-cuda120")
_DECODER_WHEELS = (
    "nvidia-nvimgcodec-cu13",
    "nvidia-nvimgcodec-cu12",
    "nvidia-nvjpeg",
    "nvidia-nvjpeg-cu12",
)
_FRAMEWORKS = (
    "torch",
    "tensorflow",
    "tensorflow-cpu",
    "mindspore",
    "jax",
    "paddlepaddle",
    "paddlepaddle-gpu",
)
_EXTENSIONS = (
    "_counters",
    "engines.cpu._kernel",
    "images._headers",
    "images._splice",
    "planning._draws",
    "storage._read",
)
_ENGINE_SECONDS = 300
_VIDEO_LIBRARY = "libnvcuvid.so.1"


def check_installation(device: str) -> list[Finding]:
    findings = [
        Finding("Feedline", "ok", _version("feedline") or "not installed; run from its source"),
        Finding("Python", "ok", f"{platform.python_version()} on {platform.platform()}"),
        Finding("Frameworks", "ok", _versions(_FRAMEWORKS) or "none; batches come as NumPy arrays"),
    ]
    if sys.platform != "linux":
        fix = "Start a server on Linux, and pass its address as server=."
        return [*findings, Finding("System", "problem", "servers run on Linux only", fix)]
    cuda = _driver_cuda_version()
    extra = "server-cuda12" if cuda and cuda < (13, 0) else "server"
    install_fix = f'In a clone of Feedline, run: pip install ".[{extra}]"'
    findings += [*_check_packages(install_fix), _check_extensions(), *_check_gpu(cuda)]
    if has_problem(findings):
        findings.append(Finding("Engine", "problem", "not tested, since packages are missing"))
    else:
        findings += _check_engine(device, has_gpu=cuda is not None, install_fix=install_fix)
    findings.append(Finding("Cores", "ok", f"{available_cores()} usable of {os.cpu_count()}"))
    return [*findings, _check_shared_memory(), *_check_cache()]


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _versions(distributions: Iterable[str]) -> str:
    return ", ".join(f"{name} {found}" for name in distributions if (found := _version(name)))


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _check_packages(install_fix: str) -> Iterator[Finding]:
    if missing := [name for name, module in _LIBRARIES.items() if not _is_installed(module)]:
        yield Finding("Libraries", "problem", f"missing: {', '.join(missing)}", install_fix)
    else:
        yield Finding("Libraries", "ok", f"{_versions(_LIBRARIES)}, libzmq {zmq.zmq_version()}")
    if not _is_installed("nvidia.dali"):
        yield Finding("DALI", "problem", "not installed; needed even without a GPU", install_fix)
    elif all(map(_version, _DALI_WHEELS)):
        fix = f"Run: pip uninstall {' '.join(_DALI_WHEELS)}. {install_fix}"
        yield Finding("DALI", "note", "two builds overwrite each other's files", fix)
    else:
        versions = _versions(_DALI_WHEELS + _DECODER_WHEELS)
        yield Finding("DALI", "ok", versions or "installed, from an unknown wheel")


def _check_extensions() -> Finding:
    folder = Path(feedline_loader.__path__[0])
    # Look for the files instead of importing, since the server's libraries may be missing.
    missing = [
        name
        for name in _EXTENSIONS
        if not any((folder / (name.replace(".", "/") + end)).exists() for end in EXTENSION_SUFFIXES)
    ]
    if missing:
        fix = "Install a C compiler and Python's headers, then install Feedline again."
        detail = f"not built, so loading on the CPU is slower: {', '.join(missing)}"
        return Finding("C extensions", "note", detail, fix)
    simd = importlib.import_module("feedline_loader.engines.cpu._kernel").simd
    return Finding("C extensions", "ok", f"built; the CPU engine runs its {simd} code")


def _driver_cuda_version() -> tuple[int, int] | None:
    try:
        return cuda_driver.driver_version()
    except ServerError:
        return None


def _check_gpu(cuda: tuple[int, int] | None) -> Iterator[Finding]:
    if cuda is None:
        fix = "If there is a GPU, install NVIDIA's driver; give a container --gpus all."
        yield Finding("Driver", "note", "no NVIDIA driver (libcuda.so.1)", fix)
        yield Finding("GPU", "note", "none")
        return
    yield Finding("Driver", "ok", f"supports CUDA {cuda[0]}.{cuda[1]}")
    yield _check_video_library()
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        yield Finding("GPU", "note", f"nvidia-smi failed: {error}")
    else:
        for number, line in enumerate(result.stdout.splitlines()):
            yield Finding(f"GPU {number}", "ok", line)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield Finding("Visible GPUs", "ok", f"CUDA_VISIBLE_DEVICES={visible}")


def _check_video_library() -> Finding:
    try:
        ctypes.CDLL(_VIDEO_LIBRARY)
    except OSError as error:
        fix = (
            "Give a container NVIDIA_DRIVER_CAPABILITIES=compute,utility,video. On a host, install "
            "the driver's video decoding library."
        )
        return Finding("Video library", "note", f"no hardware JPEG decoder, since {error}", fix)
    return Finding("Video library", "ok", f"{_VIDEO_LIBRARY}, for the hardware JPEG decoder, loads")


def _check_engine(device: str, has_gpu: bool, install_fix: str) -> list[Finding]:
    # A driver that is incompatible with DALI can crash or hang a process.
    try:
        started, _ = call_in_child(f"{__name__}:_start_engine", [device], _ENGINE_SECONDS)
    except ChildFailed as failure:
        is_broken_package = str(failure).startswith(("ImportError", "ModuleNotFoundError"))
        return [
            Finding("Engine", "problem", str(failure), install_fix if is_broken_package else None)
        ]
    name, reason, warnings = started
    wastes_gpu = has_gpu and device != "cpu" and "gpu" not in name
    engine = Finding("Engine", "note" if wastes_gpu else "ok", f"{name}, since {reason}")
    return [engine, *(Finding("Fallback", "note", warning) for warning in warnings)]


def _start_engine(device: str) -> tuple[str, str, tuple[str, ...]]:
    from feedline_loader.engines.select import choose_engine
    from feedline_server.supervisor.plan import find_gpus

    gpus, kind = find_gpus(device), device.partition(":")[0]
    devices = [device] if gpus is None else [f"{kind}:{index}" for index in gpus] or [kind]
    engines, reasons = zip(*(choose_engine(each, "auto", 1) for each in devices), strict=True)
    warnings = tuple(warning for engine in engines for warning in engine.warnings)
    return "+".join(engine.name for engine in engines), reasons[0], warnings


def _check_shared_memory() -> Finding:
    if error := probe_memfd():
        is_blocked = error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS)
        fix = "Allow memfd_create in the container's seccomp profile." if is_blocked else None
        return Finding("Shared memory", "note", f"{error}; batches take the slower socket", fix)
    return Finding("Shared memory", "ok", "works, through memfd; /dev/shm's size does not matter")


def _check_cache() -> Iterator[Finding]:
    if not _is_installed("platformdirs"):
        return
    try:
        configured = read_settings({}, os.environ).options.cache_dir
    except FeedlineError as error:
        yield Finding("Settings", "problem", str(error))
        return
    folder = Path(configured or default_cache_dir()).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        free = terminal.format_bytes(shutil.disk_usage(nearest).free)
        yield Finding("Cache", "ok", f"{folder}, {free} free")
    else:
        fix = "To keep indexes, set FEEDLINE_CACHE_DIR or --cache-dir to a writable folder."
        yield Finding("Cache", "note", f"{folder} cannot be written", fix)
