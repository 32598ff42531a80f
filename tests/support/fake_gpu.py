"""Test doubles that run the GPU engine's code on the CPU. They show nothing about a real GPU."""

import ctypes
import itertools
import threading
import uuid
from collections import defaultdict
from functools import partial
from pathlib import Path

from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from feedline_loader.engines import cuda_driver
from feedline_loader.engines.dali import pipelines

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 2, 201, 700
_ERROR_NAMES = {
    INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE",
    OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY",
    INVALID_CONTEXT: b"CUDA_ERROR_INVALID_CONTEXT",
    ILLEGAL_ADDRESS: b"CUDA_ERROR_ILLEGAL_ADDRESS",
}
_NEEDS_CONTEXT = ("cuMem", "cuStream", "cuEvent", "cuCtxSynchronize")


def install_fake_gpu(monkeypatch, gpus=1):
    """Replace libcuda, and have DALI run a GPU's graphs on the CPU. Returns the fake driver."""
    driver = FakeCudaDriver(gpus)
    monkeypatch.setattr(cuda_driver, "load_driver", lambda: driver)
    monkeypatch.setattr(pipelines, "Pipeline", partial(_call_with, Pipeline, {"device_id": None}))
    for name in ("image", "image_slice"):
        on_cpu = partial(_call_with, getattr(fn.decoders, name), {"device": "cpu"})
        monkeypatch.setattr(fn.decoders, name, on_cpu)
    monkeypatch.setattr(DataNode, "gpu", lambda node: node)
    return driver


def _call_with(function, overrides, *arguments, **options):
    return function(*arguments, **options | overrides)


class FakeCudaDriver:
    """libcuda, with host memory as the GPU's. A copy happens only once its event is waited for."""

    def __init__(self, gpus):
        self.failures = {}
        """The status that a function returns instead of running, by the function's name."""
        self.calls = []
        self.registered = {}
        """The size of each registered range, by its address."""
        self.copies = []
        """For each finished copy: its host address, its size, and whether that was registered."""
        self.unregistered_too_late = []
        self._gpus = gpus
        self._handles = itertools.count(1)
        self._thread = threading.local()
        self._queued = defaultdict(list)
        self._recorded = {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        function = getattr(self, f"_{name}")

        def call(*arguments):
            self.calls.append(name)
            if name.startswith(_NEEDS_CONTEXT) and not getattr(self._thread, "contexts", 0):
                return INVALID_CONTEXT
            return self.failures.get(name) or function(*map(_unwrap, arguments)) or 0

        return call

    def _cuInit(self, flags):
        return INVALID_VALUE if flags else 0

    def _cuDriverGetVersion(self, version):
        version.value = 13000

    def _cuGetErrorName(self, status, name):
        name.value = _ERROR_NAMES[status]

    def _cuDeviceGetCount(self, count):
        count.value = self._gpus

    def _cuDeviceGet(self, device, index):
        device.value = index
        return INVALID_VALUE if index >= self._gpus else 0

    def _cuDeviceGetName(self, name, length, device):
        name.value = b"Fake GPU"

    def _cuDeviceGetUuid_v2(self, id, device):
        id.raw = uuid.UUID(int=device + 1).bytes

    def _cuDeviceTotalMem_v2(self, size, device):
        size.value = 16 << 30

    def _cuMemGetInfo_v2(self, free, total):
        free.value, total.value = 15 << 30, 16 << 30

    def _new_handle(self, handle, argument):
        handle.value = next(self._handles)

    _cuDevicePrimaryCtxRetain = _cuStreamCreate = _cuEventCreate = _new_handle

    def _cuCtxPushCurrent_v2(self, context):
        self._thread.contexts = getattr(self._thread, "contexts", 0) + 1

    def _cuCtxPopCurrent_v2(self, context):
        self._thread.contexts -= 1

    def _cuCtxSynchronize(self):
        return 0

    def _cuMemHostRegister_v2(self, address, size, flags):
        if self._is_registered(address, 1):
            return INVALID_VALUE
        self.registered[address] = size
        return 0

    def _cuMemHostUnregister(self, address):
        if f"\n{address:x}-" not in "\n" + Path("/proc/self/maps").read_text():
            self.unregistered_too_late.append(address)
        return 0 if self.registered.pop(address, None) else INVALID_VALUE

    def _cuMemcpyDtoHAsync_v2(self, host, device, size, stream):
        self._queued[stream].append((host, device, size))

    def _cuEventRecord(self, event, stream):
        self._recorded[event] = self._queued.pop(stream, [])

    def _cuEventSynchronize(self, event):
        for host, device, size in self._recorded.pop(event):
            ctypes.memmove(host, device, size)
            self.copies.append((host, size, self._is_registered(host, size)))

    def _is_registered(self, address, size):
        ranges = list(self.registered.items())
        return any(
            start <= address and address + size <= start + length for start, length in ranges
        )


def _unwrap(argument):
    """The object behind a pointer or a buffer, or else the argument's number."""
    if isinstance(argument, ctypes.Array | int):
        return argument
    return argument._obj if hasattr(argument, "_obj") else argument.value
