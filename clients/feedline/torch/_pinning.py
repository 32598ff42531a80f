"""Pinning shared-memory slots, so that a GPU reads a batch where the server wrote it.

This is the client's only module that calls the CUDA runtime directly.
"""

import os
import threading
from collections.abc import Iterable
from typing import Any

import torch

from feedline._transport.shared_memory import MappedSlot
from feedline_protocol.columns import address_of

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every GPU.


class PinnedSlots:
    """Registers each slot with CUDA once, and keeps it mapped until it is unregistered.

    No copy from the slots may be running during a call.
    """

    def __init__(self, device: torch.device) -> None:
        self.warnings: list[str] = []
        self._device = device
        self._addresses: dict[MappedSlot, int] = {}
        self._has_failed = False
        self._pid = os.getpid()

    def update(self, slots: Iterable[MappedSlot]) -> None:
        """Unpin the slots that have been retired, and pin those of `slots` that are new."""
        self._unpin([slot for slot in self._addresses if slot.is_retired])
        for slot in slots:
            if not (slot in self._addresses or slot.is_retired or self._has_failed):
                # A failed call leaves its error pending on the calling thread, whose next kernel
                # would raise it. PyTorch has no way to clear it, so use a thread that then ends.
                thread = threading.Thread(target=self._pin, args=(slot,), name="feedline-pin")
                thread.start()
                thread.join()

    def close(self) -> None:
        # The registrations belong to the parent of a forked process, which cannot use CUDA.
        if os.getpid() == self._pid:
            self._unpin(list(self._addresses))

    def _pin(self, slot: MappedSlot) -> None:
        address = address_of(memoryview(slot.memory))
        try:
            with torch.cuda.device(self._device):
                status = _cudart().cudaHostRegister(address, len(slot.memory), _PORTABLE)
            torch.cuda.check_error(int(status))
        except Exception as error:
            self._has_failed = True
            self.warnings.append(
                f"CUDA cannot pin the server's shared memory ({error}), so batches are copied once "
                "more on their way to the GPU, which is slower. The host may be short of memory, "
                "or a sandbox may not allow pinning."
            )
        else:
            self._addresses[slot] = address

    def _unpin(self, slots: list[MappedSlot]) -> None:
        for slot in slots:
            with torch.cuda.device(self._device):
                # This fails only if the GPU is lost, which the trainer's own calls will report.
                _cudart().cudaHostUnregister(self._addresses[slot])
            del self._addresses[slot]


def _cudart() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
