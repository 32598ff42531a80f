"""Copying a pipeline's results from the GPU straight into a job's outputs."""

import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline_loader.engines.base import GpuLost
from feedline_loader.engines.cuda_driver import Gpu
from feedline_loader.planning.steps import Array, Output
from feedline_protocol.errors import ServerError


class Downloader:
    """Registers each slot with the driver when it is first written to. Thread-safe.

    A slot is any array made by `np.frombuffer` from an `mmap`. Other memory is used for one batch
    only, and registering it would cost more than the driver's ordinary copy does.
    """

    def __init__(self, gpu: Gpu, warn: Callable[[str], None]) -> None:
        self._gpu = gpu
        self._warn = warn
        self._lock = threading.Lock()
        self._registered: set[int] = set()
        self._may_register = True

    def copy(self, batches: Sequence[Any], outputs: Sequence[Output]) -> None:
        """Copy each of DALI's batches into its output, and wait until all have arrived."""
        copies = []
        for batch, output in zip(batches, outputs, strict=True):
            if isinstance(output, np.ndarray) and (slot := _slot_of(output)) is not None:
                self._register(slot)
            for tensor, target in _pairs(batch, output):
                # The driver copies raw bytes, so nothing else would notice a mismatch.
                if tuple(tensor.shape()) != target.shape or not target.flags.c_contiguous:
                    raise ServerError(
                        f"DALI made images of shape {tensor.shape()}, which cannot be copied into "
                        f"an array of shape {target.shape}. Please report this as a bug."
                    )
                copies.append((target.ctypes.data, tensor.data_ptr(), target.nbytes))
        self._gpu.copy_to_host(copies)

    def _register(self, slot: Array) -> None:
        address = slot.ctypes.data
        if address in self._registered:
            return
        with self._lock:
            if address in self._registered or not self._may_register:
                return
            try:
                self._gpu.register(address, slot.nbytes)
            except GpuLost:
                raise
            except ServerError as error:
                self._may_register = False
                self._warn(
                    f"Batches are copied from the GPU more slowly, because {error}. The host may "
                    "be short of memory, or may not allow shared memory to be page-locked."
                )
                return
            self._registered.add(address)
        # The finalizer holds the mapping, so the slot is unregistered before it is unmapped. Every
        # view holds the slot, so no copy is still running by then.
        weakref.finalize(slot, self._unregister, address, slot.base).atexit = False

    def _unregister(self, address: int, mapping: object) -> None:
        """Takes no lock, because the garbage collector may call it on a thread that holds one."""
        self._registered.discard(address)
        with suppress(ServerError):
            self._gpu.unregister(address)


def _slot_of(array: Array) -> Array | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    owner = array.base.obj if isinstance(array.base, memoryview) else array.base
    return array if isinstance(owner, mmap.mmap) else None


def _pairs(batch: Any, output: Output) -> Iterator[tuple[Any, Array]]:
    """Each tensor with its target: one pair if both sides are stacked, or else one per image."""
    if isinstance(output, np.ndarray) and batch.is_dense_tensor():
        yield batch.as_tensor(), output
    else:
        yield from zip((batch[row] for row in range(len(batch))), output, strict=True)
