"""Reads records by id and verifies their checksums."""

import os
import time
from collections.abc import Iterator

from crc32c import crc32c

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.tfrecord.framing import FOOTER, HEADER, OVERHEAD, mask_crc
from feedline_loader.sources.tfrecord.index import RecordIndex
from feedline_loader.sources.tfrecord.shards import raise_if_changed, read_error
from feedline_loader.sources.tfrecord.unpacked import MARK_INTERVAL_SECONDS
from feedline_loader.storage.buffers import borrow_buffer
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.open_files import OpenFile, may_keep_more
from feedline_loader.storage.spans import SpanRows, read_spans
from feedline_protocol.errors import LimitError
from feedline_protocol.keyed import Ids


class RecordReader:
    """Reads from local shards, unpacked copies and object stores. Thread-safe."""

    def __init__(self, index: RecordIndex, context: SourceContext) -> None:
        self._index, self._roots, self._limits = index, context.roots, context.limits
        self._files: dict[int, OpenFile] = {}
        self._bad_records: set[tuple[int, int]] = set()
        """The shard and offset of records that are corrupt in the compressed shard itself, so that
        unpacking the shard again cannot repair them."""
        self._next_mark = 0.0
        self._remote_shards = {
            number
            for number, shard in enumerate(index.shards)
            if is_url(shard.path) and number not in index.copies
        }

    def features(self, ids: Ids, keys: tuple[str, ...]) -> SpanRows:
        """The features of the sound records in local files. `payloads` reads the unread rows."""
        index, size = self._index, self._start_read(ids)
        # This list keeps the descriptors open, even if another thread closes the reader.
        files = [self._files.get(shard) or self._file(shard) for shard in index.locate(ids)[0]]
        return read_spans(
            [file if isinstance(file, bytes) else file.fd for file in files],
            self._roots,
            self._limits,
            capacity=size if any(files) else 0,
            offsets=index.offsets[ids],
            lengths=index.lengths[ids] + OVERHEAD,
            checksums=index.checksums[ids],
            keys=keys,
        )

    def payloads(self, ids: Ids) -> Iterator[memoryview | str]:
        """Each record's payload, or the reason why it is a bad sample."""
        index, buffer = self._index, borrow_buffer(self._start_read(ids))
        lengths, checksums = index.lengths[ids].tolist(), index.checksums[ids].tolist()
        shards, offsets = index.locate(ids)[0], index.offsets[ids].tolist()
        records = list(zip(shards, offsets, lengths, checksums, strict=True))
        remote = [r for r in records if r[0] in self._remote_shards] if self._remote_shards else []
        fetched = iter(map_concurrently(self._fetch, remote))
        current_shard, end = -1, 0
        for shard, offset, length, checksum in records:
            if shard in self._remote_shards:
                yield _verify(memoryview(next(fetched)), checksum)
                continue
            if shard != current_shard:
                file, current_shard = self._files.get(shard) or self._open(shard), shard
            start, end = end, end + length + OVERHEAD
            payload = _read_into(buffer[start:end], file.fd, offset, checksum)
            may_be_repaired = isinstance(payload, str) and shard in index.copies
            if may_be_repaired and (shard, offset) not in self._bad_records:
                file = self._keep(shard, index.copies[shard].open_verified())
                payload = _read_into(buffer[start:end], file.fd, offset, checksum)
                if isinstance(payload, str):
                    self._bad_records.add((shard, offset))
            if isinstance(payload, str):
                raise_if_changed(index.shards[shard], self._roots)
            yield payload

    def close(self) -> None:
        self._files.clear()
        for copy in self._index.copies.values():
            copy.close()

    def _start_read(self, ids: Ids) -> int:
        """Mark the unpacked copies as in use, and return the records' size if it is allowed."""
        if time.monotonic() >= self._next_mark:
            self._next_mark = time.monotonic() + MARK_INTERVAL_SECONDS
            for copy in self._index.copies.values():
                copy.mark_used()
        size = int(self._index.lengths[ids].sum()) + OVERHEAD * len(ids)
        if size > (limit := self._limits.max_batch_bytes):
            raise LimitError(
                f"The records of one batch take {size:,} bytes, but the server's "
                f"--max-batch-bytes is {limit:,}. Use smaller batches, or raise the limit"
            )
        return size

    def _file(self, number: int) -> OpenFile | bytes:
        """A shard for `read_spans`: open if it may stay open, else its path, or b"" to skip it."""
        if number in self._remote_shards:
            return b""
        if may_keep_more():
            return self._open(number)
        return b"" if number in self._index.copies else bytes(self._index.shards[number].path)

    def _fetch(self, record: tuple[int, int, int, int]) -> bytes:
        number, start, length, _ = record
        shard, end = self._index.shards[number], start + length + OVERHEAD
        try:
            return self._roots.read_object_range(shard.path, start, end, shard.mtime_ns)
        except OSError as error:
            raise_if_changed(shard, self._roots)
            raise read_error(shard.path, error) from error

    def _open(self, number: int) -> OpenFile:
        if copy := self._index.copies.get(number):
            return self._keep(number, copy.open())
        shard = self._index.shards[number]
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


def _read_into(record: memoryview, fd: int, offset: int, checksum: int) -> memoryview | str:
    try:
        done = os.preadv(fd, (record,), offset)
        while done < len(record):
            if not (more := os.preadv(fd, (record[done:],), offset + done)):
                return "the record is cut short"
            done += more
    except OSError as error:
        return f"the record cannot be read ({error.strerror})"
    return _verify(record, checksum)


def _verify(record: memoryview, checksum: int) -> memoryview | str:
    if HEADER.unpack_from(record) != (len(record) - OVERHEAD, mask_crc(crc32c(record[:8]))):
        return "the checksum of the record's length is wrong"
    payload = record[HEADER.size : -FOOTER.size]
    # Compare with the index's checksum too, to detect a different record at this offset.
    if not FOOTER.unpack_from(record, -FOOTER.size)[0] == checksum == mask_crc(crc32c(payload)):
        return "the checksum of the record's data is wrong"
    return payload
