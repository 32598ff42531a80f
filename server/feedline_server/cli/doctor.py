"""`feedline doctor`. It reports missing packages, so it must work with only the `cli` extra."""

import ctypes
import errno
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
import zmq

import feedline_loader
from feedline_loader.cores import available_cores
from feedline_protocol.errors import FeedlineError
from feedline_server.cli.common import terminal
from feedline_server.cli.config import read_settings
from feedline_server.options import default_cache_dir
from feedline_server.shared_memory.memfd import probe_memfd

_LIBRARIES = {
    "numpy": "numpy", "pyzmq": "zmq", "msgspec": "msgspec", "pillow": "PIL", "psutil": "psutil",
    "simplejpeg": "simplejpeg", "crc32c": "crc32c", "platformdirs": "platformdirs",
    "protobuf": "google.protobuf", "xxhash": "xxhash",
}  # fmt: skip
_DALI_WHEELS = ("nvidia-dali-cuda130", "nvidia-dali-cuda120")
_FRAMEWORKS = (
    "torch",
    "tensorflow",
    "tensorflow-cpu",
    "mindspore",
    "paddlepaddle",
    "paddlepaddle-gpu",
)
_EXTENSIONS = ("engines.cpu._kernel", "images._headers", "images._splice", "storage._read")
_TIMEOUT_SECONDS = 120

# Runs in a child process, since a driver that is incompatible with DALI can crash or hang it.
_START_ENGINE_SCRIPT = """
import json, sys
from feedline_protocol.errors import FeedlineError
from feedline_loader.engines.select import choose_engine
try:
    engine, reason = choose_engine(sys.argv[1], "auto", 1)
except FeedlineError as error:
    sys.exit(str(error))
print(json.dumps([engine.name, reason]))
"""


class Finding(msgspec.Struct):
    topic: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = msgspec.field(default=None, name="cure")


def doctor(
    device: Annotated[str, typer.Option(help="The device: auto, cpu, gpu or gpu:N.")] = "auto",
    as_json: terminal.AsJson = False,
) -> None:
    """Show which engine a server would use here, what is missing, and how to fix it."""
    with terminal.progress_bar() as show_progress:
        show_progress("Starting the engine", 0, None)
        findings = _run_checks(device)
    can_serve = all(finding.status != "problem" for finding in findings)
    if as_json:
        terminal.print_json({"ok": can_serve, "findings": findings})
    else:
        terminal.print_table(["", "", ""], ([f.status, f.topic, f.detail] for f in findings))
        terminal.print_line()
        for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
            terminal.print_line(f"To fix: {fix}")
        verdict = "A server can run here." if can_serve else "A server cannot run here yet."
        terminal.print_line(verdict)
    if not can_serve:
        raise typer.Exit(terminal.EXIT_PROBLEMS_FOUND)


def _run_checks(device: str) -> list[Finding]:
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
    if any(finding.status == "problem" for finding in findings):
        findings.append(Finding("Engine", "problem", "not tested, since packages are missing"))
    else:
        findings.append(_check_engine(device, has_gpu=cuda is not None, install_fix=install_fix))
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
        yield Finding("DALI", "ok", _versions(_DALI_WHEELS) or "installed, from an unknown wheel")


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
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _check_gpu(cuda: tuple[int, int] | None) -> Iterator[Finding]:
    if cuda is None:
        fix = "If there is a GPU, install NVIDIA's driver; give a container --gpus all."
        yield Finding("Driver", "note", "no NVIDIA driver (libcuda.so.1)", fix)
        yield Finding("GPU", "note", "none")
        return
    yield Finding("Driver", "ok", f"supports CUDA {cuda[0]}.{cuda[1]}")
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


def _check_engine(device: str, has_gpu: bool, install_fix: str) -> Finding:
    # Give the child our sys.path. With the default path, files in the working folder
    # would shadow the modules that the child imports.
    program = f"import sys; sys.path[:] = {sys.path!r}\n{_START_ENGINE_SCRIPT}"
    command = [sys.executable, "-c", program, device]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        detail = f"it did not start within {_TIMEOUT_SECONDS} seconds"
        return Finding("Engine", "problem", detail, "Check the driver, or use --device cpu.")
    if child.returncode:
        error = (child.stderr.splitlines() or [f"it ended with status {child.returncode}"])[-1]
        fix = install_fix if "Traceback" in child.stderr else None
        return Finding("Engine", "problem", error, fix)
    name, reason = json.loads(child.stdout.splitlines()[-1])
    wastes_gpu = has_gpu and device != "cpu" and "gpu" not in name
    return Finding("Engine", "note" if wastes_gpu else "ok", f"{name}, since {reason}")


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
