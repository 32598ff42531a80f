"""Where each sample's members are, its label, and which values the JSON members hold.

The index has each sample's first block, and two arrays for each extension: the member's distance
from that block, which is 0 if the sample lacks it, and its size. Every array has the smallest
integer type that fits, so a sample with an image, a caption and a label takes about 20 bytes.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline_loader.sources.files.names import display_name
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.shards.index import ShardContent, ShardIndex, ShardScan
from feedline_loader.sources.shards.tar import BLOCK_BYTES, Member, TarListing
from feedline_loader.sources.webdataset import values
from feedline_loader.sources.webdataset.samples import Sample, ShardSamples
from feedline_loader.storage.index_cache import Arrays
from feedline_protocol.errors import LimitError, SampleError, SourceError
from feedline_protocol.keyed import Ids

_VERSION = 3
# Each extension takes memory for every sample, and names with dots make a new one for each file.
_MAX_EXTENSIONS = 256
# A JSON object may have other names in every sample. Past this number, new names are not columns.
_MAX_JSON_COLUMNS = 10_000
_SAMPLES_PER_REPORT = 256
_BYTES_PER_REPORT = 1 << 20


class LabelKind(IntEnum):
    MISSING = 0
    NUMBER = 1
    NAME = 2
    """The stored number is a position in `Metadata.label_names`."""
    OTHER = 3
    """A float or a list, which the index does not hold."""
    UNREADABLE = 4


class OtherLabels(msgspec.Struct):
    """A summary of one column's labels of the kind `OTHER`."""

    kinds: int = 0
    """Their `values.Kinds`. A list of lists counts as an object."""
    lengths: set[int] = set()
    highest: int = 0
    """The highest integer in any list."""

    def add(self, label: Any) -> None:
        items = np.atleast_1d(label).tolist() if isinstance(label, np.ndarray) else label
        self.kinds |= values.kinds_of(items)
        if isinstance(items, list):
            self.kinds |= values.Kinds.OBJECT.value if list in map(type, items) else 0
            self.lengths.add(len(items))
            self.highest = max([self.highest, *(n for n in items if type(n) is int and n < 2**63)])


class Metadata(msgspec.Struct):
    extensions: dict[str, int] = {}
    """The number of samples that have each extension."""
    json_kinds: dict[str, int] = {}
    """The `values.Kinds` of each column that is a value inside a JSON member."""
    label_names: dict[bytes, int] = {}
    other_labels: dict[str, OtherLabels] = {}
    unreadable_members: int = 0


class MemberIndex(ShardIndex):
    """`label_columns` are the columns whose values the index keeps, if the shards have them."""

    def __init__(self, shards: ShardList, label_columns: Sequence[str]) -> None:
        scanner = _Scanner(shards, label_columns)
        super().__init__(
            shards, f"index {_VERSION} {list(label_columns)}", scanner.scan, scanner.finish
        )
        self.metadata = msgspec.msgpack.decode(self.arrays["metadata"].data, type=Metadata)

    def has(self, extension: str) -> NDArray[np.bool_]:
        return self.arrays[f"blocks {extension}"].astype(bool)

    def sizes(self, extension: str) -> NDArray[Any]:
        return self.arrays[f"sizes {extension}"]

    def starts(self, ids: Ids) -> Ids:
        """The offset of each sample's first header."""
        return self.arrays["starts"][ids].astype(np.int64) * BLOCK_BYTES

    def header_sizes(self, ids: Ids) -> Ids:
        """The size of the headers of each sample's first member."""
        return self.arrays["header blocks"][ids].astype(np.int64) * BLOCK_BYTES

    def spans(self, ids: Ids, extensions: Sequence[str]) -> tuple[Ids, Ids, Ids]:
        """The rows that have one of the extensions, and those members' offsets and sizes.

        A sample must not have more than one of them.
        """
        blocks, sizes = np.zeros((2, len(ids)), np.int64)
        for extension in extensions:
            blocks += self.arrays[f"blocks {extension}"][ids]
            sizes += self.sizes(extension)[ids]
        rows = np.flatnonzero(blocks)
        return rows, self.starts(ids[rows]) + blocks[rows] * BLOCK_BYTES, sizes[rows]

    def labels(self, column: str) -> tuple[NDArray[np.uint8], NDArray[Any]] | None:
        """Each sample's `LabelKind` and number, or None if no sample has a value."""
        if (kinds := self.arrays.get(f"label kinds {column}")) is None:
            return None
        return kinds, self.arrays[f"labels {column}"]


def member_size_error(name: str, size: int, limit: int) -> LimitError:
    return LimitError(
        f"The member {name} takes {size:,} bytes, but the server's --max-record-bytes is "
        f"{limit:,}. Raise the limit to read it"
    )


class _Scanner:
    def __init__(self, shards: ShardList, label_columns: Sequence[str]) -> None:
        self._label_columns, self._limits = label_columns, shards.context.limits
        self._metadata = Metadata()

    def scan(self, content: ShardContent) -> ShardScan:
        fd, next_report = content.fd, 0

        def read(size: int, offset: int) -> bytes:
            nonlocal next_report
            if offset >= next_report:
                next_report = offset + _BYTES_PER_REPORT
                content.report(offset)
            return os.pread(fd, max(0, min(size, content.size - offset)), offset)

        listing = TarListing(read, content.size)
        found = ShardSamples(listing, content.shard.path)
        self._metadata.unreadable_members += found.unreadable
        samples = found.samples
        starts = np.array([sample.start for sample in samples], np.int64)
        ends = np.array([sample.header_end for sample in samples], np.int64)
        arrays = {"starts": starts // BLOCK_BYTES, "header blocks": (ends - starts) // BLOCK_BYTES}
        for extension, members in self._by_extension(samples, content).items():
            rows = np.fromiter(members, np.int64)
            blocks, sizes = np.zeros((2, len(samples)), np.int64)
            offsets = np.array([member.offset for member in members.values()], np.int64)
            blocks[rows] = (offsets - starts[rows]) // BLOCK_BYTES
            sizes[rows] = [member.size for member in members.values()]
            arrays |= {f"blocks {extension}": blocks, f"sizes {extension}": sizes}
            for column, labels in self._read_values(extension, members, content).items():
                arrays |= self._label_arrays(column, labels, len(samples))
        listing_digest = _digest(b"\0".join(sample.key for sample in samples), arrays, "label")
        content_digest = _digest(b"", arrays, "sizes")
        arrays = {name: _narrowed(array) for name, array in arrays.items()}
        arrays |= {"listing digests": listing_digest, "content digests": content_digest}
        return ShardScan(len(samples), arrays, listing.damage, listing.good_bytes)

    def finish(self) -> Arrays:
        return {"metadata": np.frombuffer(msgspec.msgpack.encode(self._metadata), np.uint8)}

    def _by_extension(
        self, samples: list[Sample], content: ShardContent
    ) -> dict[str, dict[int, Member]]:
        """Each extension's members, by sample number."""
        found: defaultdict[bytes, dict[int, Member]] = defaultdict(dict)
        for row, sample in enumerate(samples):
            for stored, member in sample.members.items():
                found[stored][row] = member
        by_extension = {display_name(stored): members for stored, members in found.items()}
        counts = self._metadata.extensions
        for extension, members in by_extension.items():
            counts[extension] = counts.get(extension, 0) + len(members)
            if len(counts) > _MAX_EXTENSIONS:
                raise SourceError(
                    f"The shards have more than {_MAX_EXTENSIONS} different extensions, such as "
                    f"{extension!r} in {str(content.shard.path)!r}. An extension starts at a file "
                    "name's first dot, so write the shards with keys that have no dots. For class "
                    "folders in an archive, use Folder(...)"
                )
        return by_extension

    def _read_values(
        self, extension: str, members: dict[int, Member], content: ShardContent
    ) -> dict[str, dict[int, Any]]:
        """Note the JSON values' kinds, and return the labels that these members hold."""
        is_json, prefix = values.is_json(extension), f"{extension}."
        labels: dict[str, dict[int, Any]] = {
            column: {}
            for column in self._label_columns
            if (column.startswith(prefix) if is_json else column == extension)
        }
        if not is_json and (not labels or values.is_binary(extension)):
            return {}
        for number, (row, member) in enumerate(members.items()):
            if member.size > (limit := self._limits.max_record_bytes):
                where = f"{display_name(member.name)!r} in {str(content.shard.path)!r}"
                raise member_size_error(where, member.size, limit)
            if not number % _SAMPLES_PER_REPORT:
                content.report(content.size)
            value = self._parse(extension, content.read(member.size, member.offset))
            for column, found in labels.items():
                is_inside = is_json and value is not LabelKind.UNREADABLE
                found[row] = values.find_value(value, column[len(prefix) :]) if is_inside else value
        return labels

    def _parse(self, extension: str, data: bytes) -> Any:
        with contextlib.suppress(SampleError):
            if values.is_number(extension):
                return values.parse_number(data)
            if not values.is_json(extension):
                value = values.member_value(extension, data)
                return value.strip() or None if isinstance(value, str) else value
            kinds = self._metadata.json_kinds
            values.note_kinds(document := values.parse_json(data), extension, kinds)
            while len(kinds) > _MAX_JSON_COLUMNS:
                kinds.popitem()
            return document
        return LabelKind.UNREADABLE

    def _label_arrays(self, column: str, labels: dict[int, Any], count: int) -> Arrays:
        if all(label is None or label is LabelKind.UNREADABLE for label in labels.values()):
            return {}
        kinds, numbers, names = [0] * count, [0] * count, self._metadata.label_names
        for row, label in labels.items():
            if label is LabelKind.UNREADABLE:
                kinds[row] = label
            elif isinstance(label, int) and abs(label) < 2**63:
                kinds[row], numbers[row] = LabelKind.NUMBER, label
            elif isinstance(label, str):
                name = label.encode(errors="backslashreplace")
                kinds[row], numbers[row] = LabelKind.NAME, names.setdefault(name, len(names))
            elif label is not None:
                kinds[row] = LabelKind.OTHER
                self._metadata.other_labels.setdefault(column, OtherLabels()).add(label)
        return {
            f"label kinds {column}": np.array(kinds, np.int64),
            f"labels {column}": np.array(numbers, np.int64),
        }


def _digest(first: bytes, arrays: Arrays, prefix: str) -> NDArray[np.uint8]:
    """Checkpoints depend on this digest, so it must never change."""
    digest = xxhash.xxh3_64(first)
    for name in sorted(name for name in arrays if name.startswith(prefix)):
        digest.update(name.encode() + arrays[name].astype("<i8").tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _narrowed(array: NDArray[np.int64]) -> NDArray[Any]:
    """Never uint64, because NumPy joins that type and a signed one as floats."""
    low, high = array.min(initial=0), array.max(initial=0)
    for dtype in (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return array.astype(dtype)
    return array
