"""Moving batches to a device ahead of the trainer."""

import copy
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from feedline._batch.batch import Batch
from feedline._batch.collate import CompactImages
from feedline._transport.shared_memory import MappedSlot
from feedline._warnings import warn
from feedline.torch._finishing import Move, finish
from feedline.torch._pinning import PinnedSlots
from feedline_protocol.errors import RecipeError


@dataclass(frozen=True)
class PendingUpload:
    """A batch that the GPU may still be finishing. `event` marks the end of that work."""

    batch: Any
    tensors: list[torch.Tensor]
    device: torch.device
    event: Any
    warnings: list[str]
    """The uploader's unissued warnings, which must be issued on the trainer's thread."""

    def wait(self) -> Any:
        """Make the current CUDA stream wait for the batch, without blocking, and return it."""
        while self.warnings:
            warn(self.warnings.pop(0))
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self.event)
        for tensor in self.tensors:
            tensor.record_stream(stream)
        return self.batch


class Uploader:
    """Copies batches to a device, and finishes their compact images there.

    Create it on the trainer's thread, because the device "cuda" means the creating thread's current
    GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream: Any = None
        if device.type == "cuda":
            if not torch.cuda.is_available():
                raise RecipeError(f"PyTorch finds no GPU. Remove device={str(device)!r}.")
            index: int | None = device.index
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._pinned = PinnedSlots(device)
            # `peek()` uploads on the trainer's thread, perhaps while the transform thread does.
            self._lock = threading.Lock()
            weakref.finalize(self, self._pinned.close).atexit = False
        self._device = device

    def __call__(self, batch: Any, slots: Sequence[MappedSlot]) -> Any:
        if self._stream is None:
            return _finish_all(_map_values(batch, torch.Tensor, self._move), self._move)
        with self._lock, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._pinned.update(slots)
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            try:
                try:
                    moved = _map_values(batch, torch.Tensor, self._move)
                finally:
                    copied.record(self._stream)
                moved = _finish_all(moved, self._move)
                finished = self._stream.record_event()
            finally:
                # The server may overwrite the slots once `batch` is dropped, even after an error.
                # Only this thread waits: the trainer and the server work on other batches.
                copied.synchronize()
        tensors: list[torch.Tensor] = []
        _map_values(moved, torch.Tensor, tensors.append)
        if not tensors:
            return batch
        return PendingUpload(moved, tensors, self._device, finished, self._pinned.warnings)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor.to(self._device)
        # `pin_memory` copies nothing if the tensor lies in a pinned slot.
        pinned = tensor.pin_memory() if tensor.is_cpu else tensor
        return pinned.to(self._device, non_blocking=True)


def _finish_all(batch: Any, move: Move) -> Any:
    return _map_values(batch, CompactImages, lambda images: finish(images, move))


def _map_values(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to every instance of `kind` in a nested batch."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        mapped = {key: _map_values(item, kind, function) for key, item in value.items()}
        return value.with_fields(mapped) if isinstance(value, Batch) else mapped
    if is_dataclass(value) and not isinstance(value, type):
        moved = copy.copy(value)
        for field in fields(value):
            item = _map_values(getattr(value, field.name), kind, function)
            object.__setattr__(moved, field.name, item)
        return moved
    if isinstance(value, list | tuple):
        items = [_map_values(item, kind, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
