"""Reads shards in large blocks, for a recipe that shuffles in windows.

A window's samples are a few long stretches of the shards, in random order. So the first sample
that needs a block causes all of it to be read, and the block is kept until the window has passed.
"""

import contextlib
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from feedline_loader.storage.object_store.client import map_concurrently
from feedline_protocol.keyed import Ids

Span = tuple[int, int, int]
"""A shard number, an offset and a length."""
_Block = tuple[int, int]
"""A shard number, and a block number within the shard."""

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 64 << 10, 4 << 20
# An epoch reads the 17 blocks where its streams meet twice. Small blocks keep that share low.
_MIN_BLOCKS_PER_EPOCH = 128
# Two windows are in use when one ends, and each of their 16 stretches has two partial blocks.
_WINDOWS_KEPT, _PARTIAL_BLOCKS = 2, 64
_IDLE_SECONDS = 30
# Linux reads no more than the device's read-ahead size for one call, which by default is this.
_ADVICE_BYTES = 128 << 10

_lock = threading.Lock()
_reserved: weakref.WeakSet["BlockCache"] = weakref.WeakSet()


def block_size(total_bytes: int) -> int:
    """Does not depend on the window, so that all recipes share the entries of the disk cache."""
    return min(max(total_bytes // _MIN_BLOCKS_PER_EPOCH, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)


def bytes_to_keep(total_bytes: int, window_share: float) -> int:
    """`window_share` is the fraction of the samples that one window holds."""
    windows = int(_WINDOWS_KEPT * window_share * total_bytes)
    return min(windows + _PARTIAL_BLOCKS * block_size(total_bytes), total_bytes)


class BlockCache:
    """The most recently used blocks of shards in a bucket, in memory. Thread-safe."""

    def __init__(
        self, fetch: Callable[[Span], bytes], sizes: Sequence[int], block_bytes: int, capacity: int
    ) -> None:
        self._fetch, self._sizes, self._block_bytes = fetch, sizes, block_bytes
        self.capacity = capacity
        self._blocks: OrderedDict[_Block, Future[memoryview]] = OrderedDict()
        self._held_bytes, self._used_at = 0, 0.0

    def reserve(self, limit: int) -> bool:
        """Whether this cache may be used, if all caches together may hold `limit` bytes.

        A cache gets all of its capacity or none, because a cache that is too small for its window
        would fetch a whole block for nearly every sample.
        """
        with _lock:
            self._used_at = now = time.monotonic()
            if self not in _reserved:
                for idle in [cache for cache in _reserved if now - cache._used_at > _IDLE_SECONDS]:
                    idle._evict(0)
                    _reserved.remove(idle)
                if self.capacity + sum(cache.capacity for cache in _reserved) <= limit:
                    _reserved.add(self)
            return self in _reserved

    def read(self, spans: Sequence[Span]) -> list[memoryview]:
        size = self._block_bytes
        numbers = [range(start // size, -(-(start + length) // size)) for _, start, length in spans]
        blocks = self._get(
            {(s[0], n) for s, each in zip(spans, numbers, strict=True) for n in each}
        )
        results = []
        for (shard, start, length), each in zip(spans, numbers, strict=True):
            parts = [
                blocks[shard, n][max(0, start - n * size) : start + length - n * size] for n in each
            ]
            results.append(parts[0] if len(parts) == 1 else memoryview(b"".join(parts)))
        return results

    def _get(self, wanted: set[_Block]) -> dict[_Block, memoryview]:
        """Fetch the blocks that no other thread has fetched or is fetching."""
        with _lock:
            missing = [block for block in wanted if block not in self._blocks]
            for block in missing:
                self._blocks[block] = Future()
                self._held_bytes += self._span(block)[2]
            for block in wanted:
                self._blocks.move_to_end(block)
            futures = {block: self._blocks[block] for block in wanted}
            self._evict(self.capacity)
        try:
            fetched = map_concurrently(self._fetch, list(map(self._span, missing)))
        except BaseException as error:
            with _lock:
                for block in missing:
                    if self._blocks.get(block) is futures[block]:
                        self._remove(block)
                    futures[block].set_exception(error)
            raise
        for block, data in zip(missing, fetched, strict=True):
            futures[block].set_result(memoryview(data))
        return {block: future.result() for block, future in futures.items()}

    def _span(self, block: _Block) -> Span:
        shard, start = block[0], block[1] * self._block_bytes
        return shard, start, min(self._block_bytes, self._sizes[shard] - start)

    def _evict(self, max_bytes: int) -> None:
        while self._held_bytes > max_bytes:
            self._remove(next(iter(self._blocks)))

    def _remove(self, block: _Block) -> None:
        del self._blocks[block]
        self._held_bytes -= self._span(block)[2]


class Readahead:
    """Has the kernel read whole blocks of local shards into its page cache. Thread-safe."""

    def __init__(self, block_bytes: int, capacity: int) -> None:
        self._block_bytes, self._max_blocks = block_bytes, -(-capacity // block_bytes)
        self._recent: OrderedDict[_Block, None] = OrderedDict()

    def new_blocks(self, shards: Ids, offsets: Ids) -> list[_Block]:
        """The blocks in which the spans start, except those that were returned recently."""
        blocks = set(zip(shards.tolist(), (offsets // self._block_bytes).tolist(), strict=True))
        with _lock:
            new = sorted(block for block in blocks if block not in self._recent)
            self._recent.update(dict.fromkeys(new))
            while len(self._recent) > self._max_blocks:
                self._recent.popitem(last=False)
        return new

    def start_reading(self, fd: int, number: int) -> None:
        start, end = number * self._block_bytes, (number + 1) * self._block_bytes
        with contextlib.suppress(OSError):
            for at in range(start, end, _ADVICE_BYTES):
                os.posix_fadvise(fd, at, min(_ADVICE_BYTES, end - at), os.POSIX_FADV_WILLNEED)
