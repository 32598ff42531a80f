"""The C shortcuts for sound, ordinary records. Where they were not compiled, they decline."""

from typing import Any

__all__ = ["plain_values", "read_sound"]

try:
    from feedline_loader.sources.tfrecord._native import plain_values, read_sound
except ImportError:

    def plain_values(payload: memoryview, keys: tuple[str, ...], /) -> list[Any] | None:
        return None

    def read_sound(record: memoryview, handle: int, offset: int, checksum: int, /) -> bool:
        return False
