"""Slots: the shared-memory buffers for batches. Each is a memfd, so a crash cannot leak it."""

import contextlib
import itertools
import math
import mmap
import os
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from feedline_loader.cores import cgroup_folders
from feedline_loader.planning.steps import Array
from feedline_protocol.framing import aligned_empty
from feedline_protocol.messages import Buffer
from feedline_server.monitoring.memory import spare_bytes
from feedline_server.shared_memory.memfd import create_memfd, map_memfd

# Arrays smaller than this go through the ZeroMQ socket, so that a client that keeps only a batch's
# labels holds no slot.
_MIN_SLOT_BYTES = 64 << 10
_MAX_SLOTS_PER_CLIENT = 64


class SharedMemoryBudget:
    """Limits the total size of all clients' slots."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._cgroups = cgroup_folders("memory")
        self._lock = threading.Lock()

    def reserve(self, size: int, replaced: int = 0) -> None:
        """`replaced` is the number of bytes that the caller will release if this succeeds."""
        # Check first: Linux overcommits, so it would kill a process rather than refuse the memory.
        if size > spare_bytes(self._cgroups):
            raise OSError("the server's machine or container is nearly out of memory")
        with self._lock:
            if self.used + size - replaced > self.limit:
                raise OSError(f"the server's --shared-memory of {self.limit:,} bytes is used up")
            self.used += size

    def release(self, size: int) -> None:
        with self._lock:
            self.used -= size


@dataclass(eq=False)
class Slot:
    id: int
    memory: Array
    descriptor: int | None
    """Open until it has been passed to the client."""
    mapping: mmap.mmap
    free_since: float = 0.0

    @classmethod
    def create(cls, id: int, size: int) -> "Slot":
        descriptor = create_memfd(size)
        try:
            mapping = map_memfd(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        return cls(id, np.frombuffer(mapping, np.uint8), descriptor, mapping)

    def starts_with(self, array: Array) -> bool:
        return array.flags.c_contiguous and np.may_share_memory(self.memory[:1], array)

    def close_descriptor(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class SlotPool:
    """One client's slots. Workers acquire them, and the client releases them."""

    def __init__(self, budget: SharedMemoryBudget, channel: socket.socket) -> None:
        self.channel = channel
        self._budget = budget
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._slots: dict[int, Slot] = {}
        self._free: list[Slot] = []
        self._held_by_client: set[int] = set()
        self._retired: list[int] = []
        self._closed = False

    def acquire(self, size: int) -> Slot | None:
        """Returns None if the pool is closed, or is full with no free slot.

        Raises OSError if memory is short.
        """
        with self._lock:
            if self._closed:
                return None
            fitting = [slot for slot in self._free if len(slot.memory) >= size]
            if fitting:
                # Take the smallest slot that fits. On a tie take the most recently freed, so that
                # surplus slots stay unused and `retire_idle` can free them.
                best = min(reversed(fitting), key=lambda slot: len(slot.memory))
                self._free.remove(best)
                return best
            # When batches grow, as groups do, each new slot replaces an old one. A much smaller
            # slot is kept if there is room, because it probably serves another field.
            is_full = len(self._slots) >= _MAX_SLOTS_PER_CLIENT
            outgrown = [slot for slot in self._free if is_full or 3 * len(slot.memory) > size]
            if is_full and not outgrown:
                return None
            # Rounded up, so that batches of varying size still find slots to reuse.
            granularity = max(mmap.PAGESIZE, 1 << (size.bit_length() - 5))
            size = math.ceil(size / granularity) * granularity
            # Reserve first, or a pool short of memory would retire and remake slots forever.
            self._budget.reserve(size, replaced=len(outgrown[0].memory) if outgrown else 0)
            if outgrown:
                self._free.remove(outgrown[0])
                self._retire(outgrown[0])
            id = next(self._ids)
        try:
            slot = Slot.create(id, size)
        except OSError:
            self._budget.release(size)
            raise
        with self._lock:
            self._slots[id] = slot
            if not self._closed:
                return slot
            self._retire(slot)
            return None

    def return_unused(self, slots: Sequence[Slot]) -> None:
        with self._lock:
            if not self._closed:
                self._set_free(slots)

    def send_to_client(self, slots: Sequence[Slot]) -> tuple[int, ...]:
        """Pass new slots' descriptors. Returns the ids of slots retired since the last call."""
        for slot in slots:
            if slot.descriptor is not None:
                message = b"%d" % slot.id
                socket.send_fds(self.channel, [message], [slot.descriptor], socket.MSG_NOSIGNAL)
                slot.close_descriptor()
        with self._lock:
            self._held_by_client.update(slot.id for slot in slots)
            retired, self._retired = self._retired, []
        return tuple(retired)

    def release(self, ids: Sequence[int]) -> None:
        with self._lock:
            released = self._held_by_client.intersection(ids)
            self._held_by_client -= released
            self._set_free([self._slots[id] for id in released])

    def retire_idle(self, idle_seconds: float) -> None:
        with self._lock:
            while self._free and time.monotonic() - self._free[0].free_since > idle_seconds:
                # Drop the slot first: a GPU engine keeps its pages locked until it is collected.
                mapping = self._free[0].mapping
                self._retire(self._free.pop(0))
                # Free the pages now, since the client unmaps the slot only at its next batch.
                with contextlib.suppress(OSError):
                    mapping.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        """Retire all slots. A worker that is still writing keeps its mapping until it is done."""
        with self._lock:
            self._closed = True
            self._free.clear()
            self._held_by_client.clear()
            for slot in list(self._slots.values()):
                self._retire(slot)

    def _set_free(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.free_since = time.monotonic()
        self._free += slots

    def _retire(self, slot: Slot) -> None:
        del self._slots[slot.id]
        slot.close_descriptor()
        self._budget.release(len(slot.memory))
        self._retired.append(slot.id)


class BatchAllocator:
    """One batch's memory: the client's slots if possible, or else ZeroMQ frames on the heap."""

    def __init__(self, pool: SlotPool | None) -> None:
        self._pool = pool
        self._placed: set[Slot] = set()
        self.slots: list[Slot] = []
        self.frames: list[Array] = []
        self.shortage: str | None = None
        """Why shared memory ran out, if it did."""

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if slot := self._acquire(size):
            return slot.memory[:size].view(dtype).reshape(shape)
        return aligned_empty(shape, dtype)

    def place(self, array: Array) -> Buffer:
        """Add an array to the reply. An array on the heap is copied to a slot if possible."""
        slot = next((slot for slot in self.slots if slot.starts_with(array)), None)
        if slot is None and not self.shortage and (slot := self._acquire(array.nbytes)):
            slot.memory[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        if slot is None:
            self.frames.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            return Buffer(frame=len(self.frames) - 1)
        self._placed.add(slot)
        return Buffer(slot=slot.id)

    def free_unsent(self, batch_failed: bool) -> None:
        """Free the slots that `place` did not add to the reply, or all memory if `batch_failed`."""
        if batch_failed:
            self._placed, self.frames = set(), []
        if self._pool is not None and len(self._placed) < len(self.slots):
            self._pool.return_unused([slot for slot in self.slots if slot not in self._placed])
            self.slots = [slot for slot in self.slots if slot in self._placed]

    def _acquire(self, size: int) -> Slot | None:
        if self._pool is not None and size >= _MIN_SLOT_BYTES:
            try:
                if slot := self._pool.acquire(size):
                    self.slots.append(slot)
                    return slot
            except OSError as error:
                self.shortage = str(error)
        return None
