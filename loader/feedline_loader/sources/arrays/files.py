"""Reads rows of the arrays in an .npy or .npz file. Nothing is ever unpickled."""

import io
import math
import re
import threading
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from feedline_loader.sources.archive.zip import LOCAL_HEADER, is_encrypted, open_zip
from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.shards.files import ShardFiles
from feedline_loader.sources.shards.find import ShardList, raise_if_changed
from feedline_loader.sources.shards.format import HEAD_BYTES, ShardFormat
from feedline_loader.sources.shards.index import ShardContent, ShardIndex, ShardScan
from feedline_protocol.errors import LimitError, SourceError
from feedline_protocol.keyed import Ids

_NPY_SIGNATURE = b"\x93NUMPY"
_NPZ_START = re.compile(rb"PK\x03\x04.{26}[^/\0]+\.npy", re.DOTALL)
_MAX_HEADER_BYTES = 1 << 14
_MAX_COMPRESSION_RATIO = 500

NUMPY = ShardFormat(
    name="NumPy",
    file_name=re.compile(r"\.np[yz]$", re.IGNORECASE),
    has_signature=lambda head: head.startswith(_NPY_SIGNATURE) or bool(_NPZ_START.match(head)),
    signature_bytes=HEAD_BYTES,
    signature="an .npy or .npz header",
    may_be_compressed=False,
)


class _Header(msgspec.Struct, frozen=True):
    name: str
    """Empty in an .npy file."""
    shape: tuple[int, ...]
    dtype: str
    offset: int | None
    """Where the rows start. None if they cannot be read singly, as in a compressed array."""
    crc: int = 0
    """The checksum that an .npz file stores for the array."""


class ArrayFile:
    def __init__(self, path: Path, context: SourceContext) -> None:
        context.roots.stat(path)  # Raises for a missing file, which ShardList takes for a glob.
        if context.roots.is_folder(path):
            raise SourceError(
                f"{str(path)!r} is a folder. Name its files, as in "
                "Arrays(image='x.npy', label='y.npy')"
            )
        self.shards = ShardList(str(path), NUMPY, context)
        index = ShardIndex(self.shards, "headers 2", _scan)
        self.reader = ShardFiles(index)
        headers = msgspec.msgpack.decode(index.arrays["headers"].data, type=list[_Header])
        self.arrays = {header.name: StoredArray(self, header) for header in headers}


class StoredArray:
    """One array of a file. Thread-safe.

    Rows are read with `pread`, not from a memory map, because a file that is overwritten while it
    is mapped would crash the server.
    """

    def __init__(self, file: ArrayFile, header: _Header) -> None:
        self.name, self.shape, self.dtype = header.name, header.shape, np.dtype(header.dtype)
        self.crc = header.crc
        self.title = (f"{self.name!r} in " if self.name else "") + file.shards.title
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._shards, self._reader, self._offset = file.shards, file.reader, header.offset
        self._limits = file.shards.context.limits
        self._loaded: NDArray[Any] | None = None
        self._lock = threading.Lock()

    @property
    def is_read_in_place(self) -> bool:
        return self._offset is not None

    def take(self, ids: Ids, errors: dict[int, str]) -> NDArray[Any]:
        """The rows at `ids`. A row that cannot be read is added to `errors`."""
        self._limits.check_batch(len(ids), len(ids) * self.row_bytes)
        if self._offset is None:
            return self.load().take(ids, axis=0)
        size = self.row_bytes
        read = self._reader.read(ids * 0, self._offset + ids * size, np.full_like(ids, size))
        errors |= read.errors
        rows: Any = [row or bytes(size) for row in read.values] if read.errors else read.values
        values = np.ndarray((len(ids), *self.shape[1:]), self.dtype, bytearray().join(rows))
        return _in_native_order(values)

    def load(self) -> NDArray[Any]:
        """The whole array, which stays in memory."""
        with self._lock:
            if self._loaded is None:
                self._check_size()
                self._loaded = _in_native_order(self._read_whole())
            return self._loaded

    def _check_size(self) -> None:
        size, limits = self.shape[0] * self.row_bytes, self._limits
        is_bomb = size > max(limits.max_record_bytes, _MAX_COMPRESSION_RATIO * self._shards[0].size)
        if is_bomb or size > limits.max_batch_bytes:
            flag = "--max-record-bytes" if is_bomb else "--max-batch-bytes"
            raise LimitError(
                f"The array {self.title} would take {size:,} bytes of memory, which is above the "
                f"server's {flag}. Raise the limit, or save the array with "
                "np.save(path, np.ascontiguousarray(array)), so that it is read in place"
            )

    def _read_whole(self) -> NDArray[Any]:
        raise_if_changed(shard := self._shards[0], self._shards.context.roots)
        content = ShardContent(shard, self._shards, lambda offset: None)
        with open(content.fd, "rb", closefd=False) as file:
            if not self.name:
                return np.asarray(npy.read_array(file, allow_pickle=False))
        with open_zip(content) as archive, archive.open(f"{self.name}.npy") as member:
            try:
                return np.asarray(npy.read_array(member, allow_pickle=False))
            except ValueError as error:
                raise zipfile.BadZipFile(error) from None


def _in_native_order(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(values.dtype.newbyteorder("="), order="C", copy=False)


def _scan(content: ShardContent) -> ShardScan:
    path, head = content.shard.path, content.read(_MAX_HEADER_BYTES, 0)
    NUMPY.check(path, head)
    try:
        if head.startswith(_NPY_SIGNATURE):
            headers = [_parse_header("", head, 0, content.size)]
        else:
            headers = list(_npz_headers(content))
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError, EOFError) as error:
        raise SourceError(
            f"The NumPy file {str(path)!r} is truncated or damaged ({error}). Copy or save it again"
        ) from None
    return ShardScan(1, {"headers": np.frombuffer(msgspec.msgpack.encode(headers), np.uint8)})


def _npz_headers(content: ShardContent) -> Iterator[_Header]:
    with open_zip(content) as archive:
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if not name or name == info.filename:
                continue
            if is_encrypted(info) or info.compress_type > zipfile.ZIP_DEFLATED:
                raise ValueError(f"{name!r} is encrypted, or is not compressed as NumPy does it")
            with archive.open(info) as member:
                head = member.read(_MAX_HEADER_BYTES)
            start, size = None, info.file_size
            if info.compress_type == zipfile.ZIP_STORED:
                _, *lengths = LOCAL_HEADER.unpack(
                    content.read(LOCAL_HEADER.size, info.header_offset)
                )
                start = info.header_offset + LOCAL_HEADER.size + sum(lengths)
                size = min(size, content.size - start)
            yield msgspec.structs.replace(_parse_header(name, head, start, size), crc=info.CRC)


def _parse_header(name: str, head: bytes, start: int | None, size: int) -> _Header:
    """`start` is where the array's `size` bytes are in the file, or None if they are compressed."""
    file = io.BytesIO(head)
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    needed = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
    if not all(0 <= side < 2**63 for side in shape) or file.tell() + needed > size:
        raise ValueError(f"an array of shape {shape} needs {needed:,} bytes")
    offset = None if start is None or is_fortran else start + file.tell()
    return _Header(name, shape, dtype.str, offset)
