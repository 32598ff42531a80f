"""Nested values between the server and a worker: arrays in shared memory, the rest in msgpack."""

import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import ALIGNMENT

_ARRAY, _TUPLE, _SCALAR = range(3)
_MIN_BYTES = 1 << 20
_ARRAY_KINDS = "biufcSUMm"
_PLAIN_TYPES = (bool, int, float, str, bytes, type(None))


class Buffer:
    """A file in memory that both processes map. Its first word is the index of the running item."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _create_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        self.used = ALIGNMENT
        self._map = mmap.mmap(self.descriptor, 0)
        self._first_word = memoryview(self._map)[:8].cast("q")
        self._lent: weakref.ref[NDArray[np.uint8]] | None = None
        self._allocated: tuple[NDArray[np.uint8], int] | None = None

    @property
    def is_free(self) -> bool:
        """Whether every array that `read` returned without a copy has been collected."""
        return self._lent is None or self._lent() is None

    @property
    def running_item(self) -> int:
        return self._first_word[0]

    @running_item.setter
    def running_item(self, index: int) -> None:
        self._first_word[0] = index

    def clear(self) -> None:
        self.used, self.running_item = ALIGNMENT, -1

    def write(self, value: object) -> bytes:
        """Append the value's arrays to the buffer, and return the rest of the value."""
        return msgspec.msgpack.encode(self._flatten(value))

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Memory in the buffer, which `write` does not have to copy until the next `allocate`."""
        start = self._take(size)
        self._allocated = np.frombuffer(self._map, np.uint8, size, start), start
        return self._allocated[0]

    def read(self, encoded: list[bytes], *, copy: bool) -> list[Any]:
        """The values that the other process wrote. Set `used` to that process's value first."""
        self._reserve(self.used)
        # NumPy makes this array the base of every view, so it lives as long as any view does.
        memory = np.frombuffer(self._map, np.uint8)
        self._lent = weakref.ref(memory)
        return [_decode(item, memory, copy) for item in encoded]

    def _flatten(self, value: Any) -> Any:
        if type(value) in _PLAIN_TYPES:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
            return _extension(_ARRAY, [value.dtype.str, value.shape, self._append(value)])
        if isinstance(value, np.generic) and value.dtype.kind in "biufc":
            return _extension(_SCALAR, [value.dtype.str, value.tobytes()])
        if isinstance(value, tuple):
            return _extension(_TUPLE, list(map(self._flatten, value)))
        if isinstance(value, list):
            return list(map(self._flatten, value))
        if isinstance(value, Mapping):
            return {self._flatten(key): self._flatten(item) for key, item in value.items()}
        return self._flatten(to_plain(value))

    def _append(self, array: NDArray[Any]) -> int:
        if self._allocated and array is self._allocated[0]:
            return self._allocated[1]
        start = self._take(array.nbytes)
        np.ndarray(array.shape, array.dtype, self._map, start)[...] = array
        return start

    def _take(self, size: int) -> int:
        start = self.used
        self.used += math.ceil(size / ALIGNMENT) * ALIGNMENT
        self._reserve(self.used)
        return start

    def _reserve(self, size: int) -> None:
        if size > len(self._map):
            if size > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, 2 * size)
            self._map = mmap.mmap(self.descriptor, 0)


def to_plain(value: Any) -> Any:
    """Convert a tensor or a Pillow image to an array, and a subclass to its built-in type."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    is_array_like = hasattr(value, "__array__") or hasattr(type(value), "__array_interface__")
    if is_array_like and (array := np.asarray(value)).dtype.kind in _ARRAY_KINDS:
        return array
    raise TypeError(
        f"a {type(value).__name__} cannot be sent between processes; return arrays, tensors, "
        "Pillow images, numbers, text or bytes, or tuples, lists and dicts of them"
    )


def _extension(code: int, content: object) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode(content))


def _decode(encoded: bytes | memoryview, memory: NDArray[np.uint8], copy: bool) -> Any:
    def decode_extension(code: int, data: memoryview) -> Any:
        if code == _TUPLE:
            return tuple(_decode(data, memory, copy))
        if code == _SCALAR:
            dtype, raw = msgspec.msgpack.decode(data)
            return np.frombuffer(raw, dtype)[0]
        dtype, shape, start = msgspec.msgpack.decode(data)
        stop = start + math.prod(shape) * np.dtype(dtype).itemsize
        array = memory[start:stop].view(dtype).reshape(shape)
        return array.copy() if copy else array

    return msgspec.msgpack.decode(encoded, ext_hook=decode_extension)


def _create_file() -> int:
    try:
        descriptor = os.memfd_create("feedline-worker")
    except (OSError, AttributeError):
        # Some sandboxes forbid the call, and some builds of Python lack it.
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _MIN_BYTES)
    return descriptor
