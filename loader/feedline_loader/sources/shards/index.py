"""Where each sample is, found by one scan of the shards and cached on disk."""

import os
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_loader.open_files import OpenFile
from feedline_loader.sources.base import short_digest
from feedline_loader.sources.shards.find import Shard, ShardList, read_error
from feedline_loader.sources.shards.format import HEAD_BYTES
from feedline_loader.sources.shards.unpacked import UnpackedCopy, content_of
from feedline_loader.storage.index_cache import Arrays
from feedline_loader.storage.object_store.urls import is_url
from feedline_protocol.keyed import Ids

_PROGRESS_INTERVAL_SECONDS = 0.1


class Damage(IntEnum):
    """Why a scan stopped before the end of a shard. Cached indexes store these numbers."""

    NONE = 0
    TRUNCATED = 1
    CORRUPT_LENGTH = 2
    BROKEN_COMPRESSION = 3
    CORRUPT_HEADER = 4
    DATA_AFTER_END = 5
    CORRUPT_FOOTER = 6


_DAMAGE_MESSAGES = {
    Damage.TRUNCATED: "is truncated",
    Damage.CORRUPT_LENGTH: "has a corrupt record length",
    Damage.BROKEN_COMPRESSION: "has a truncated or corrupt compressed stream",
    Damage.CORRUPT_HEADER: "has a corrupt header",
    Damage.DATA_AFTER_END: "has a hole, or another archive appended after its end,",
    Damage.CORRUPT_FOOTER: "is truncated or has a corrupt footer",
}


class ShardContent:
    """One shard's bytes while it is scanned. A compressed shard has been unpacked."""

    def __init__(self, shard: Shard, shards: ShardList, report: Callable[[int], None]) -> None:
        self.shard, self.size = shard, shard.size
        self.report = report
        """Call this often during a scan, with the offset that it has reached."""
        self.file: OpenFile | None = None
        self._roots = shards.context.roots

    @property
    def fd(self) -> int:
        """A descriptor, for a scan of the whole shard. A shard in a bucket is downloaded."""
        if self.file is None:
            self.file = OpenFile(self._roots.open(self.shard.path))
            if is_url(self.shard.path) and os.fstat(self.file.fd).st_size != self.shard.size:
                # The object has changed, or the store decompressed it. A ranged read raises the
                # error that says which, where a scan would report a damaged shard.
                self._roots.read_object_range(self.shard.path, 0, 1, self.shard.mtime_ns)
        return self.file.fd

    def read(self, size: int, offset: int) -> bytes:
        """Up to `size` bytes. Until `fd` is used, each read from a bucket is one request."""
        if self.file or not is_url(self.shard.path):
            return os.pread(self.fd, size, offset)
        if (end := min(offset + size, self.size)) <= offset:
            return b""
        return self._roots.read_object_range(self.shard.path, offset, end, self.shard.mtime_ns)


class ShardScan(NamedTuple):
    """What a format's scan finds in one shard."""

    samples: int
    arrays: Arrays
    """The index joins the shards' 1-D arrays of each name. If a shard has no array of some name, it
    gets one zero for each of its samples."""
    damage: Damage = Damage.NONE
    good_bytes: int = 0
    """The offset of the damage."""


class _Summary(NamedTuple):
    samples: int
    good_bytes: int
    damage: Damage
    compressed: bool


class ShardIndex:
    """The arrays that `scan` makes of each shard. Samples are numbered through the shards.

    `name_and_version` must change with the layout of the arrays, and with any option that `scan`
    uses. `finish` gives further arrays to store, after the last shard has been scanned.
    """

    def __init__(
        self,
        shards: ShardList,
        name_and_version: str,
        scan: Callable[[ShardContent], ShardScan],
        finish: Callable[[], Arrays] = dict,
    ) -> None:
        self.shards = shards
        builder = _IndexBuilder(shards, scan)

        def has_copies(stored: Arrays) -> bool:
            # If a compressed shard's unpacked copy is missing, treat the index as invalid.
            # Rebuilding it unpacks the shard again and reports the progress.
            return all(builder.copy_of(number).exists() for number in _compressed_shards(stored))

        self.arrays = shards.cached(
            name_and_version, lambda: builder.build() | finish(), has_copies
        )
        self.copies = {n: builder.copy_of(n) for n in _compressed_shards(self.arrays)}
        """The unpacked copy of each compressed shard, by shard number."""
        self._summaries = [_Summary(*row) for row in self.arrays["summaries"].tolist()]
        self.first_ids: Ids = np.cumsum([0, *(summary.samples for summary in self._summaries)])
        """Each shard's first sample id, and then the number of samples."""
        self.count = int(self.first_ids[-1])

    def shards_of(self, ids: Ids) -> Ids:
        return self.first_ids.searchsorted(ids, "right") - 1

    def locate(self, ids: Ids) -> tuple[list[int], list[int]]:
        """Each id's shard number, and its number within that shard."""
        shards = self.shards_of(ids)
        return shards.tolist(), (ids - self.first_ids[shards]).tolist()

    def damage_warnings(self) -> Iterator[str]:
        unit = self.shards.format.unit
        for shard, summary in zip(self.shards, self._summaries, strict=True):
            if summary.damage:
                yield (
                    f"The shard {str(shard.path)!r} {_DAMAGE_MESSAGES[summary.damage]} at offset "
                    f"{summary.good_bytes}{' (unpacked)' if summary.compressed else ''}, after "
                    f"{summary.samples} good {unit}{'' if summary.samples == 1 else 's'}. Copy it "
                    f'again; on_error="skip" or "replace" keeps the good {unit}s'
                )

    def listing_digest(self, *more: bytes | memoryview) -> str:
        """A digest of the shards' names and sample counts, and of `more`."""
        shards = zip(self.shards, self._summaries, strict=True)
        listing = (b"%s\0%d\0" % (os.fsencode(shard.name), s.samples) for shard, s in shards)
        return short_digest(*listing, *more)

    def is_current(self) -> bool:
        return self.shards.is_current() and all(copy.exists() for copy in self.copies.values())


def _compressed_shards(arrays: Arrays) -> list[int]:
    summaries = (_Summary(*row) for row in arrays["summaries"].tolist())
    return [number for number, summary in enumerate(summaries) if summary.compressed]


class _GrowingArray:
    """Grows in place, because joining the shards' arrays at the end would take twice the memory."""

    def __init__(self, first: NDArray[Any]) -> None:
        self._dtype, self._bytes = first.dtype, bytearray(first.tobytes())

    def extend(self, part: NDArray[Any]) -> None:
        if (dtype := np.result_type(self._dtype, part.dtype)) != self._dtype:
            self._bytes, self._dtype = bytearray(self.array().astype(dtype).data), dtype
        self._bytes += part.astype(dtype).tobytes()

    def array(self) -> NDArray[Any]:
        return np.frombuffer(self._bytes, self._dtype)


class _IndexBuilder:
    def __init__(self, shards: ShardList, scan: Callable[[ShardContent], ShardScan]) -> None:
        self._shards, self._scan = shards, scan
        self._copies: dict[int, UnpackedCopy] = {}
        self._total_bytes = sum(shard.size for shard in shards)
        self._shard_start = self._bytes_read = 0
        self._next_report = 0.0

    def copy_of(self, number: int) -> UnpackedCopy:
        if number not in self._copies:
            self._copies[number] = UnpackedCopy(self._shards[number], self._shards)
        return self._copies[number]

    def build(self) -> Arrays:
        summaries: list[_Summary] = []
        joined: dict[str, _GrowingArray] = {}
        for number, shard in enumerate(self._shards):
            try:
                scan, compressed = self._scan_shard(number)
            except OSError as error:
                raise read_error(shard.path, error) from error
            for name in {**joined, **scan.arrays}:
                if name not in joined:
                    earlier = np.zeros(sum(summary.samples for summary in summaries), np.uint8)
                    joined[name] = _GrowingArray(earlier if summaries else scan.arrays[name][:0])
                joined[name].extend(scan.arrays.get(name, np.zeros(scan.samples, np.uint8)))
            summaries.append(_Summary(scan.samples, scan.good_bytes, scan.damage, compressed))
            self._shard_start += shard.size
            self._report_progress(0)
        self._next_report = 0.0
        self._report_progress(0)
        arrays = {name: growing.array() for name, growing in joined.items()}
        return {"summaries": np.array(summaries, np.int64), **arrays}

    def _scan_shard(self, number: int) -> tuple[ShardScan, bool]:
        """The scan, and whether the shard is compressed."""
        shard, shard_format = self._shards[number], self._shards.format
        content = ShardContent(shard, self._shards, self._report_progress)
        read = partial(os.pread, content.fd) if shard_format.is_scanned_whole else content.read
        head = read(HEAD_BYTES, 0)
        unpacked_head, is_complete = shard_format.unpack_head(head), True
        if compressed := unpacked_head is not None:
            shard_format.check(shard.path, unpacked_head or b"", compressed=True)
            copy = self.copy_of(number)
            copy.delete_other_versions()
            content.file = copy.open_verified(content.fd, self._report_progress)
            content.size, is_complete = content_of(content.file)
            content.report = lambda offset: self._report_progress(None)
            head = content.read(min(HEAD_BYTES, content.size), 0)
        scan = self._scan(content)
        # Checked last, because a scan may recover samples from a shard whose start is damaged.
        if not scan.samples:
            shard_format.check(shard.path, head, compressed=compressed)
        return scan if is_complete else scan._replace(damage=Damage.BROKEN_COMPRESSION), compressed

    def _report_progress(self, offset: int | None) -> None:
        """`offset` is within the current shard. None repeats the last report, to show activity."""
        if offset is not None:
            self._bytes_read = self._shard_start + offset
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _PROGRESS_INTERVAL_SECONDS
            activity = f"Indexing {self._shards.format.name} bytes"
            self._shards.context.progress(activity, self._bytes_read, self._total_bytes)
