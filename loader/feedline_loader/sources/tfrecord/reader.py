"""Reads records by id and verifies their checksums."""

from collections.abc import Iterator

from crc32c import crc32c

from feedline_loader.sources.shards.files import ShardFiles
from feedline_loader.sources.shards.find import raise_if_changed
from feedline_loader.sources.shards.index import ShardIndex
from feedline_loader.sources.tfrecord.framing import FOOTER, HEADER, OVERHEAD, mask_crc
from feedline_loader.storage.spans import SpanRows
from feedline_protocol.keyed import Ids


class RecordReader:
    """Thread-safe."""

    def __init__(self, index: ShardIndex, files: ShardFiles) -> None:
        self._index, self._files = index, files
        self._offsets, self.lengths = index.arrays["offsets"], index.arrays["lengths"]
        self.checksums = index.arrays["checksums"]
        self._bad_records: set[int] = set()
        """The ids of records that are corrupt in the compressed shard itself, so that unpacking the
        shard again cannot repair them."""

    def features(self, ids: Ids, keys: tuple[str, ...]) -> SpanRows:
        """The features of the sound records in local files. `payloads` reads the unread rows."""
        return self._files.read_fast(*self._spans(ids), self.checksums[ids], keys)

    def payloads(self, ids: Ids) -> Iterator[memoryview | str]:
        """Each record's payload, or the reason why it is a bad sample."""
        for row, payload in enumerate(self._read(ids)):
            yield self._retry(ids[row : row + 1], payload) if isinstance(payload, str) else payload

    def _spans(self, ids: Ids) -> tuple[Ids, Ids, Ids]:
        return self._index.shards_of(ids), self._offsets[ids], self.lengths[ids] + OVERHEAD

    def _read(self, ids: Ids) -> Iterator[memoryview | str]:
        return map(_verify, self._files.read_each(*self._spans(ids)), self.checksums[ids].tolist())

    def _retry(self, one_id: Ids, problem: str) -> memoryview | str:
        """Read a bad record again if its unpacked copy may be at fault."""
        record, shard = one_id.item(), self._index.shards_of(one_id).item()
        if shard in self._index.copies and record not in self._bad_records:
            self._files.repair_copy(shard)
            if not isinstance(payload := next(self._read(one_id)), str):
                return payload
            self._bad_records.add(record)
        raise_if_changed(self._index.shards[shard], self._index.shards.context.roots)
        return problem


def _verify(record: memoryview | str, checksum: int) -> memoryview | str:
    if isinstance(record, str):
        return f"the record {record}"
    if HEADER.unpack_from(record) != (len(record) - OVERHEAD, mask_crc(crc32c(record[:8]))):
        return "the checksum of the record's length is wrong"
    payload = record[HEADER.size : -FOOTER.size]
    # Compare with the index's checksum too, to detect a different record at this offset.
    if not FOOTER.unpack_from(record, -FOOTER.size)[0] == checksum == mask_crc(crc32c(payload)):
        return "the checksum of the record's data is wrong"
    return payload
