"""An in-memory cache of decoded images, keyed by the content of their files.

An image can be evicted only after every recipe that used it is closed. LRU eviction would not work
with shuffling: it would drop each image shortly before the next epoch needs it.
"""

import secrets
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.engines.base import CacheStats
from feedline_loader.images import _splice
from feedline_loader.planning.steps import Array

# Per entry: the key, the array's header, and the slots in the dictionary and in an owner's set.
_OVERHEAD_BYTES = 640


class CacheOwner:
    """Stands for an open recipe, whose images can be evicted once this object is collected."""

    def __init__(self) -> None:
        self.keys: set[bytes] = set()


class ImageCache(CacheStats):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._lock = threading.Lock()
        self._images: dict[bytes, Array] = {}
        self._owners = weakref.WeakSet[CacheOwner]()
        self._evictable: list[bytes] = []
        self._needs_rescan = False
        self._seed = secrets.randbits(64)

    def new_owner(self) -> CacheOwner:
        owner = CacheOwner()
        weakref.finalize(owner, setattr, self, "_needs_rescan", True)
        with self._lock:
            self._owners.add(owner)
        return owner

    def keys(self, files: Sequence[Any], settings: Hashable, *geometry: Array) -> list[bytes]:
        """A key for each file's content, the settings, and the file's row of each geometry array.

        A modified file therefore never gets a stale entry.
        """
        digests = _splice.digest(files, (self._seed + hash(settings)) % 2**64)
        columns = [np.frombuffer(digests, np.int64).reshape(len(files), -1)]
        table = np.concatenate(columns + [array.view(np.int64) for array in geometry], axis=1)
        keys: list[bytes] = table.view(f"V{table[0].nbytes}").ravel().tolist()
        return keys

    def get(self, keys: list[bytes], owner: CacheOwner) -> tuple[list[Any], NDArray[np.bool_]]:
        """The images, with None for each miss, and whether each was found."""
        with self._lock:
            images = list(map(self._images.get, keys))
            found = bytes(map(is_not, images, repeat(None)))
            owner.keys.update(compress(keys, found))
            self.hits += found.count(True)
            self.misses += found.count(False)
        return images, np.frombuffer(found, bool)

    def has_room(self, pixel_bytes: Array) -> NDArray[np.bool_]:
        """For each size, whether an image of that size is likely to be kept."""
        may_evict = self._needs_rescan or self._evictable
        return pixel_bytes + _OVERHEAD_BYTES <= self.capacity - (0 if may_evict else self.used)

    def add(self, images: Iterable[tuple[bytes, Array]], owner: CacheOwner) -> None:
        """Keep those of the images that fit. Each must own its memory."""
        with self._lock:
            for key, pixels in images:
                if key not in self._images and self._evict_to_fit(_size_of(pixels)):
                    pixels.flags.writeable = False
                    self._images[key] = pixels
                    self.used += _size_of(pixels)
                    owner.keys.add(key)

    def _evict_to_fit(self, size: int) -> bool:
        if self.used + size > self.capacity and self._needs_rescan:
            self._needs_rescan = False
            self._evictable = list(set(self._images).difference(*(o.keys for o in self._owners)))
        while size <= self.capacity < self.used + size and self._evictable:
            key = self._evictable.pop()
            if not any(key in owner.keys for owner in self._owners):
                self.used -= _size_of(self._images.pop(key))
        return self.used + size <= self.capacity


def _size_of(pixels: Array) -> int:
    return pixels.nbytes + _OVERHEAD_BYTES
