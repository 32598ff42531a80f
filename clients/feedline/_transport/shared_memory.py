"""The client's end of shared memory: mapping a server's slots, and releasing them for reuse.

A slot is a block of shared memory into which the server writes one column of a batch.
"""

import mmap
import os
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline._transport.descriptors import map_without_descriptor

_SOCKET_TIMEOUT_SECONDS = 5


@dataclass(eq=False)
class MappedSlot:
    """A slot's memory, which stays mapped while this object or an array refers to it.

    Holding this object does not keep the server from reusing the slot.
    """

    memory: mmap.mmap
    is_retired: bool = False
    """Whether the slot will get no more batches."""


class SlotTable:
    """The mapped slots of one session.

    The server sends each slot's file descriptor over a Unix socket. That socket also tells the
    server when this process ends.
    """

    @classmethod
    def attach(cls, address: str, token: bytes) -> "SlotTable | None":
        """Return None if the server is on another host, or this user may not connect to it."""
        is_slot_socket = address.startswith("@feedline-") or address.endswith(".slots")
        if not (is_slot_socket and sys.platform == "linux"):
            return None
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel.settimeout(_SOCKET_TIMEOUT_SECONDS)
        try:
            channel.connect("\0" + address[1:] if address.startswith("@") else address)
            channel.send(token, socket.MSG_NOSIGNAL)
        except OSError:
            channel.close()
            return None
        return cls(channel)

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._mappings: dict[int, MappedSlot] = {}
        self._released: deque[int] = deque()
        self._holders = ForkedSlotHolders()

    def mapped(self, slot: int) -> MappedSlot:
        while slot not in self._mappings:
            self._map_next_slot()
        return self._mappings[slot]

    def view(self, slot: int) -> NDArray[np.uint8]:
        """The slot's bytes. The slot is released once this array and all its views are gone."""
        memory = np.frombuffer(self.mapped(slot).memory, np.uint8)
        self._holders.slots_in_use.add(slot)
        weakref.finalize(memory, self._released.append, slot).atexit = False
        return memory

    def take_released(self) -> tuple[int, ...]:
        """The slots that the server may reuse, and has not been told about yet."""
        released = {self._released.popleft() for _ in range(len(self._released))}
        self._holders.slots_in_use -= released
        inherited = released & self._holders.held_slots()
        self._released.extend(inherited)
        return tuple(released - inherited)

    def retire(self, slots: Iterable[int]) -> None:
        """Forget the slots that the server has freed."""
        for slot in slots:
            if mapped := self._mappings.pop(slot, None):
                mapped.is_retired = True

    def close(self) -> None:
        """Batches stay valid, because each keeps its own mapping alive."""
        self._channel.close()
        self.retire(list(self._mappings))
        self._holders.close()

    def _map_next_slot(self) -> None:
        slot, descriptors, _, _ = socket.recv_fds(self._channel, 32, 1)
        if not descriptors:
            raise OSError("no file descriptor arrived; this process may have too many open files")
        try:
            self._mappings[int(slot)] = MappedSlot(map_without_descriptor(descriptors[0]))
        finally:
            os.close(descriptors[0])


class ForkedSlotHolders:
    """The forked children that inherited slots. A slot must not be reused while such a child lives.

    Each child holds the write end of a pipe, so end-of-file shows that the child has exited.
    """

    def __init__(self) -> None:
        self.slots_in_use: set[int] = set()
        """The slots that a child would inherit now."""
        self._slots_by_pipe: dict[int, set[int]] = {}
        _all_holders.add(self)

    def add_child(self) -> int:
        """Call before a fork. Returns the pipe's write end, which only the child keeps open."""
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        self._slots_by_pipe[read_end] = self.slots_in_use.copy()
        return write_end

    def held_slots(self) -> set[int]:
        for pipe in self._slots_by_pipe.copy():
            # The read raises BlockingIOError while the child is alive.
            with suppress(BlockingIOError):
                os.read(pipe, 1)
                del self._slots_by_pipe[pipe]
                os.close(pipe)
        return {slot for slots in self._slots_by_pipe.copy().values() for slot in slots}

    def close(self) -> None:
        self.slots_in_use.clear()
        while self._slots_by_pipe:
            os.close(self._slots_by_pipe.popitem()[0])


_all_holders = weakref.WeakSet[ForkedSlotHolders]()
_fork_state = threading.local()


def _before_fork() -> None:
    # Set first, so that `_after_fork_in_parent` closes the right pipes even if `os.pipe` fails.
    _fork_state.write_ends = []
    for holders in _all_holders.copy():
        if holders.slots_in_use:
            _fork_state.write_ends.append(holders.add_child())


def _after_fork_in_parent() -> None:
    for write_end in _fork_state.write_ends:
        os.close(write_end)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_all_holders.clear,
    )
