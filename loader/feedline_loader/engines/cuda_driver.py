"""The server's calls to the NVIDIA driver, libcuda. Every failure is a ServerError."""

import ctypes
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from feedline_loader.engines.base import GpuLost
from feedline_protocol.errors import ServerError

# After one of these errors, every CUDA call of the process fails. The driver's names start with
# CUDA_ERROR_ and are in capitals; the runtime's, which DALI also reports, start with cudaError.
_STICKY_ERROR = re.compile(
    r"cuda_?error_?(illegal_?(address|instruction)|misaligned_?address|invalid_?(address_?space|pc)"
    r"|hardware_?stack_?error|launch_?(failed|failure|timeout)|assert|(ecc|nvlink)_?uncorrectable"
    r"|contained|tensor_?memory_?leak|mps_?client_?terminated|external_?device|unknown)\b",
    re.IGNORECASE,
)
_HOST_REGISTER_PORTABLE = 1
_STREAM_NON_BLOCKING = 1
_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2


@cache
def load_driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ServerError("no NVIDIA driver (libcuda.so.1) is installed") from None


def parse_gpu(device: str) -> tuple[str, int] | None:
    """The kind ("auto" or "gpu") and the index of a `--device` that names one GPU."""
    parsed = re.fullmatch(r"(auto|gpu)(?::(\d+))?", device)
    return (parsed[1], int(parsed[2] or 0)) if parsed else None


def count_gpus() -> int:
    """Return the number of GPUs. If there are none, raise a ServerError that says why."""
    driver, count = load_driver(), c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(byref(count))
    if status or not count.value:
        raise ServerError(f"the NVIDIA driver reports no GPU (CUDA status {status})")
    return count.value


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports, such as (12, 8)."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def raise_if_gpu_lost(message: str) -> None:
    """Raise GpuLost if an error's message names a CUDA error that only a new process clears."""
    if sticky := _STICKY_ERROR.search(message):
        raise GpuLost(
            f"The server lost its GPU ({sticky[0]}) and must be restarted. If this happens again, "
            "run `feedline doctor --gpu`, or start the server with --device cpu."
        ) from None


class Gpu:
    """One GPU. Any thread may use it.

    Its description needs no CUDA context, and so no GPU memory. The methods run in the GPU's
    primary context, which DALI uses too.
    """

    def __init__(self, index: int) -> None:
        self._device = c_int()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(self._device), index)
        name, id = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        memory = c_size_t()
        _call("cuDeviceGetName", name, len(name), self._device)
        _call("cuDeviceGetUuid_v2", id, self._device)
        _call("cuDeviceTotalMem_v2", byref(memory), self._device)
        self.name = name.value.decode()
        self.uuid = str(uuid.UUID(bytes=id.raw))
        """As PyTorch prints it: nvidia-smi's UUID without the "GPU-" in front."""
        self.total_memory = memory.value
        self._context: c_void_p | None = None
        self._idle_streams: list[tuple[c_void_p, c_void_p]] = []

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        with self._current():
            _call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def raise_if_lost(self) -> None:
        """Raise GpuLost if an earlier CUDA call, in any library, has broken the context."""
        with self._current():
            _call("cuCtxSynchronize")

    def register(self, address: int, size: int) -> None:
        """Page-lock host memory, so that the GPU copies straight into it."""
        with self._current():
            flags = c_uint(_HOST_REGISTER_PORTABLE)
            _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), flags)

    def unregister(self, address: int) -> None:
        with self._current():
            _call("cuMemHostUnregister", c_void_p(address))

    def copy_to_host(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Do each (host address, GPU address, size) copy, and wait for all without the GIL.

        Each concurrent call has its own stream, so the GPU works on other batches meanwhile. The
        driver passes a copy to unregistered memory through a buffer of its own.
        """
        with self._current(), self._stream() as (stream, done):
            try:
                for host, device, size in copies:
                    addresses = c_void_p(host), c_uint64(device)
                    _call("cuMemcpyDtoHAsync_v2", *addresses, c_size_t(size), stream)
            finally:
                # Even after a failure, no copy may still be writing when the memory is reused.
                # Waiting for the stream would spin on a core; this event puts the thread to sleep.
                _call("cuEventRecord", done, stream)
                _call("cuEventSynchronize", done)

    @contextmanager
    def _stream(self) -> Iterator[tuple[c_void_p, c_void_p]]:
        """A stream that no other thread is using, and an event to wait for it."""
        try:
            stream, done = self._idle_streams.pop()
        except IndexError:
            stream, done = c_void_p(), c_void_p()
            _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
            _call("cuEventCreate", byref(done), _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING)
        try:
            yield stream, done
        finally:
            self._idle_streams.append((stream, done))

    @contextmanager
    def _current(self) -> Iterator[None]:
        if self._context is None:
            # Never released: the context lives as long as the process.
            context = c_void_p()
            _call("cuDevicePrimaryCtxRetain", byref(context), self._device)
            self._context = context
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            load_driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def _call(function: str, *arguments: object) -> None:
    driver = load_driver()
    if status := getattr(driver, function)(*arguments):
        name = c_char_p()
        driver.cuGetErrorName(status, byref(name))
        error = name.value.decode() if name.value else f"CUDA status {status}"
        raise_if_gpu_lost(error)
        raise ServerError(f"the NVIDIA driver's {function} failed with {error}")
