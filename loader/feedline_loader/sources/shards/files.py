"""Reads byte ranges of shards: local files, unpacked copies and objects in buckets."""

import copy
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_loader.blobs import Blobs
from feedline_loader.open_files import OpenFile, may_keep_more
from feedline_loader.sources.shards import blocks
from feedline_loader.sources.shards.find import raise_if_changed, read_error
from feedline_loader.sources.shards.index import ShardIndex
from feedline_loader.sources.shards.unpacked import MARK_INTERVAL_SECONDS
from feedline_loader.storage.buffers import borrow_buffer
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.spans import SpanRows, read_spans
from feedline_protocol.errors import LimitError
from feedline_protocol.keyed import Ids

# Spans of one sample are fetched with one request, unless that fetches this much more than needed.
_MAX_GAP_BYTES = 64 << 10


class Contents(NamedTuple):
    values: list[memoryview | None] | Blobs
    """None for the rows in `errors`."""
    image_sizes: NDArray[np.int64]
    """See `Rows.image_sizes`."""
    errors: dict[int, str]


class ShardFiles:
    """Keeps shards open as far as the open-file limit allows. Thread-safe.

    A span is given as a shard number, an offset and a length.
    """

    def __init__(self, index: ShardIndex) -> None:
        self._shards, self._copies = index.shards, index.copies
        self._roots, self._limits = index.shards.context.roots, index.shards.context.limits
        self._files: dict[int, OpenFile] = {}
        self._next_mark = 0.0
        self._remote = {
            number
            for number, shard in enumerate(self._shards)
            if is_url(shard.path) and number not in self._copies
        }
        self._mtimes = np.array([shard.mtime_ns for shard in self._shards])
        """Zero where the file that is read is not the shard itself."""
        self._mtimes[[*self._remote, *self._copies]] = 0
        self._block_cache: blocks.BlockCache | None = None
        self._readahead: blocks.Readahead | None = None

    def with_window(self, window_share: float) -> "ShardFiles":
        """A reader of the same open files, for windows that hold this fraction of the samples."""
        sizes = [shard.size for shard in self._shards]
        block_bytes = blocks.block_size(sum(sizes))
        capacity = blocks.bytes_to_keep(sum(sizes), window_share)
        files = copy.copy(self)
        files._readahead = blocks.Readahead(block_bytes, capacity)
        if self._remote:
            files._block_cache = blocks.BlockCache(self._fetch, sizes, block_bytes, capacity)
            if capacity > (limit := self._limits.max_window_bytes):
                self._shards.context.warn(
                    f"Reading {self._shards.title} in large blocks needs {capacity:,} bytes, but "
                    f"the server's --window-memory is {limit:,}, so each sample takes a request. "
                    "Use a smaller shuffle_window, or raise the limit"
                )
        return files

    def read(self, shards: Ids, offsets: Ids, lengths: Ids, samples: Ids | None = None) -> Contents:
        """Read spans that have no checksums. Raises SourceError if a shard has been changed.

        If a sample has several spans, `samples` says which sample each span belongs to.
        """
        (values,), (sizes,), unread, _ = self.read_fast(shards, offsets, lengths)
        errors = {}
        if len(unread):
            rows, repaired = np.asarray(unread), set()
            owners = None if samples is None else samples[rows]
            results = self.read_each(shards[rows], offsets[rows], lengths[rows], owners)
            for row, first_result in zip(unread, results, strict=True):
                result, one = first_result, slice(row, row + 1)
                if isinstance(result, str) and (number := int(shards[row])) in self._copies:
                    if number not in repaired:
                        self.repair_copy(number)
                        repaired.add(number)
                    (result,) = self.read_each(shards[one], offsets[one], lengths[one])
                if isinstance(result, str):
                    errors[row] = f"the sample {result}"
                else:
                    values[row] = result
            for number in set(shards[rows].tolist()):
                self._check_unchanged(number)
        return Contents(values, sizes, errors)

    def read_fast(
        self,
        shards: Ids,
        offsets: Ids,
        lengths: Ids,
        checksums: NDArray[np.uint32] | None = None,
        keys: tuple[str, ...] | None = None,
    ) -> SpanRows:
        """`read_spans` on the spans that are in local files. `read_each` reads the unread rows."""
        size = self._start_read(lengths)
        if self._readahead:
            for number, block in self._readahead.new_blocks(shards, offsets):
                if number not in self._remote:
                    file = self._files.get(number) or self._open(number)
                    self._readahead.start_reading(file.fd, block)
        # This list keeps the descriptors open, even if another thread calls `close`.
        files = [self._files.get(number) or self._file(number) for number in shards.tolist()]
        return read_spans(
            [file if isinstance(file, bytes) else file.fd for file in files],
            self._roots,
            self._limits,
            capacity=size if any(files) else 0,
            offsets=offsets,
            lengths=lengths,
            checksums=self._mtimes[shards] if checksums is None else checksums,
            keys=keys,
        )

    def read_each(
        self, shards: Ids, offsets: Ids, lengths: Ids, samples: Ids | None = None
    ) -> Sequence[memoryview | str]:
        """Each span's bytes, or what went wrong, such as "is cut short"."""
        buffer = borrow_buffer(self._start_read(lengths))
        spans = list(zip(shards.tolist(), offsets.tolist(), lengths.tolist(), strict=True))
        remote = [row for row, span in enumerate(spans) if span[0] in self._remote]
        owners = remote if samples is None else samples[remote].tolist()
        fetched = iter(self._read_remote([spans[row] for row in remote], owners))
        results: list[memoryview | str] = []
        current, end = -1, 0
        for number, offset, length in spans:
            if number in self._remote:
                results.append(next(fetched))
                continue
            if number != current:
                file, current = self._files.get(number) or self._open(number), number
            start, end = end, end + length
            results.append(_read_into(buffer[start:end], file.fd, offset))
        return results

    def repair_copy(self, number: int) -> None:
        """Verify a compressed shard's unpacked copy, and unpack it again if it is damaged."""
        self._keep(number, self._copies[number].open_verified())

    def close(self) -> None:
        self._files.clear()
        for unpacked in self._copies.values():
            unpacked.close()

    def _start_read(self, lengths: Ids) -> int:
        """Mark the unpacked copies as in use, and return the spans' size if it is allowed."""
        if time.monotonic() >= self._next_mark:
            self._next_mark = time.monotonic() + MARK_INTERVAL_SECONDS
            for unpacked in self._copies.values():
                unpacked.mark_used()
        if (size := int(lengths.sum())) > (limit := self._limits.max_batch_bytes):
            raise LimitError(
                f"The {self._shards.format.unit}s of one batch take {size:,} bytes, but the "
                f"server's --max-batch-bytes is {limit:,}. Use smaller batches, or raise the limit"
            )
        return size

    def _check_unchanged(self, number: int) -> None:
        if self._mtimes[number]:
            raise_if_changed(self._shards[number], self._roots)

    def _file(self, number: int) -> OpenFile | bytes:
        """A shard for `read_spans`: open if it may stay open, else its path, or b"" to skip it."""
        if number in self._remote:
            return b""
        if may_keep_more():
            return self._open(number)
        return b"" if number in self._copies else bytes(self._shards[number].path)

    def _read_remote(self, spans: list[blocks.Span], samples: list[int]) -> list[memoryview]:
        if self._block_cache and self._block_cache.reserve(self._limits.max_window_bytes):
            return self._block_cache.read(spans)
        covers = _covering_spans(spans, samples)
        requests = list(dict.fromkeys(covers))
        fetched = dict(zip(requests, map_concurrently(self._fetch, requests), strict=True))
        return [
            memoryview(fetched[cover])[start - cover[1] :][:length]
            for (_, start, length), cover in zip(spans, covers, strict=True)
        ]

    def _fetch(self, span: blocks.Span) -> bytes:
        number, start, length = span
        if not length:
            return b""
        shard = self._shards[number]
        try:
            return self._roots.read_object_range(shard.path, start, start + length, shard.mtime_ns)
        except OSError as error:
            raise_if_changed(shard, self._roots)
            raise read_error(shard.path, error) from error

    def _open(self, number: int) -> OpenFile:
        if unpacked := self._copies.get(number):
            return self._keep(number, unpacked.open(verify=not self._shards.format.has_checksums))
        shard = self._shards[number]
        try:
            return self._keep(number, OpenFile(self._roots.open(shard.path)))
        except OSError as error:
            raise_if_changed(shard, self._roots)
            raise read_error(shard.path, error) from error

    def _keep(self, number: int, file: OpenFile) -> OpenFile:
        self._files.pop(number, None)
        # At the open-file limit, do not keep this file. Closing another shard to make room would
        # gain nothing, because a global shuffle reads all shards equally often.
        if file.may_stay_open():
            self._files[number] = file
        return file


def _covering_spans(spans: list[blocks.Span], samples: list[int]) -> list[blocks.Span]:
    """The span to request for each span. A sample's spans share one if they are close together."""
    by_sample: dict[int, list[blocks.Span]] = {}
    for sample, span in zip(samples, spans, strict=True):
        by_sample.setdefault(sample, []).append(span)
    covers = {}
    for sample, parts in by_sample.items():
        start = min(offset for _, offset, _ in parts)
        length = max(offset + size for _, offset, size in parts) - start
        if length - sum(size for _, _, size in parts) <= _MAX_GAP_BYTES:
            covers[sample] = parts[0][0], start, length
    return [covers.get(sample, span) for sample, span in zip(samples, spans, strict=True)]


def _read_into(span: memoryview, fd: int, offset: int) -> memoryview | str:
    done = 0
    try:
        while done < len(span):
            if not (more := os.preadv(fd, (span[done:],), offset + done)):
                return "is cut short"
            done += more
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return span
