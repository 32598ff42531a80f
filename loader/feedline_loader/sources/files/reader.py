"""Reads samples' files: sequentially from a disk, and concurrently from an object store."""

import contextlib
import errno
import itertools
import os
import sys
import threading
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline_loader.blobs import Blobs
from feedline_loader.limits import DataLimits
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_loader.storage.spans import read_spans
from feedline_protocol.errors import AccessError, LimitError, ServerError

Result = TypeVar("Result")

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Room for a batch whose files are larger than the mean. Files beyond that room are read singly.
_SPARE_BYTES = 1 << 20
_PROBED_FOR_ENCODING = 10


def read_files(
    paths: Sequence[bytes], mean_size: int, roots: Roots, limits: DataLimits, errors: dict[int, str]
) -> tuple[list[bytes | memoryview] | Blobs, NDArray[np.int64]]:
    """Each file's content and image size. Why a file is unreadable is stored in `errors[row]`."""
    capacity = len(paths) * mean_size * 5 // 4 + _SPARE_BYTES
    (contents,), (sizes,), unread, bytes_left = read_spans(paths, roots, limits, capacity=capacity)
    if unread:
        _read_rows(unread, paths, contents, bytes_left, roots, limits, errors)
    return contents, sizes


def _read_rows(
    rows: Sequence[int],
    paths: Sequence[bytes],
    contents: list[bytes | memoryview],
    bytes_left: int,
    roots: Roots,
    limits: DataLimits,
    errors: dict[int, str],
) -> None:
    """Fill in the rows that `read_spans` left: objects in buckets, and files with a problem."""
    lock = threading.Lock()
    read_object = partial(roots.read_object, max_bytes=limits.max_record_bytes)

    def fits_limits(row: int, size: int) -> bool:
        """Count the file towards the batch limit, or record it as a bad sample if too large."""
        nonlocal bytes_left
        if size > (limit := limits.max_record_bytes):
            errors[row] = (
                f"the file has {size:,} bytes, above the server's --max-record-bytes of {limit:,}"
            )
            return False
        with lock:
            if (bytes_left := bytes_left - size) < 0:
                raise LimitError(
                    "The files of one batch exceed the server's --max-batch-bytes "
                    f"of {limits.max_batch_bytes:,}. Use smaller batches, or raise the limit"
                )
        return True

    def read_remote(row: int) -> None:
        try:
            content = with_unicode_fallback(read_object, paths[row], roots)
            size, data = (content, b"") if isinstance(content, int) else (len(content), content)
            if fits_limits(row, size):
                contents[row] = data
        except OSError as error:
            errors[row] = _failure_reason(error)

    remote_rows = []
    for row in rows:
        path, contents[row] = paths[row], b""
        if path[:1] != b"/" and is_url(path):
            remote_rows.append(row)
            continue
        try:
            fd, status = with_unicode_fallback(roots.open_local, path, roots)
            try:
                if fits_limits(row, size := status.st_size):
                    data = os.read(fd, size)
                    while len(data) < size and (more := os.read(fd, size - len(data))):
                        data += more
                    contents[row] = data
            finally:
                os.close(fd)
        except OSError as error:
            errors[row] = _failure_reason(error)
    map_concurrently(read_remote, remote_rows)


def file_size(roots: Roots, path: bytes) -> int:
    """The size in bytes, or -1 if there is no such file."""
    try:
        return with_unicode_fallback(roots.file_size, path, roots)
    except OSError:
        return -1


def file_sizes(roots: Roots, paths: Sequence[bytes]) -> list[int]:
    if any(map(is_url, paths)):
        return map_concurrently(partial(file_size, roots), paths)
    return [file_size(roots, path) for path in paths]


def is_file(roots: Roots, path: str | bytes | Path) -> bool:
    """Whether a guessed path is a file. A path outside the roots counts as missing."""
    try:
        return file_size(roots, os.fsencode(path)) >= 0
    except AccessError:
        return False


def path_encoding(roots: Roots, folder: Path) -> Callable[[Sequence[str]], str]:
    """Chooses how to encode a table's paths: as the files are named, by the locale or in UTF-8.

    Checkpoints store a digest of the encoded paths, so this choice must never change.
    """
    locale = sys.getfilesystemencoding()

    def choose(paths: Sequence[str]) -> str:
        if locale != "utf-8" and (others := [path for path in paths if not path.isascii()]):
            with contextlib.suppress(UnicodeError):
                encoded = [os.fsencode(folder / path) for path in others]
                if any(is_file(roots, path) for path in encoded[:_PROBED_FOR_ENCODING]):
                    return locale
        return "utf-8"

    return choose


def with_unicode_fallback(use: Callable[[bytes], Result], path: bytes, roots: Roots) -> Result:
    """Call `use(path)`. If the file is missing, retry in the Unicode form (NFC or NFD) on disk.

    macOS writes file names in NFD, typed text is in NFC, and Linux treats them as different names.
    A table's paths are in UTF-8, but the files may be named in the locale's encoding.
    """
    try:
        return use(path)
    except FileNotFoundError:
        if path.isascii():
            raise
    parts: list[bytes] = []
    for part in path.split(b"/"):
        parts.append(part if part.isascii() else _name_on_disk(parts, part, roots))
    return use(b"/".join(parts))


def _name_on_disk(folders: list[bytes], name: bytes, roots: Roots) -> bytes:
    text = name.decode(errors="surrogateescape")
    forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    for encoding, form in itertools.product(("utf-8", sys.getfilesystemencoding()), forms):
        with contextlib.suppress(OSError, AccessError, UnicodeError):
            spelling = form.encode(encoding, "surrogateescape")
            roots.stat(b"/".join([*folders, spelling]))
            return spelling
    return name


def _failure_reason(error: OSError) -> str:
    """Why the sample is bad. Raises ServerError if the server is at fault rather than the file."""
    if error.errno in _OUT_OF_RESOURCES:
        raise ServerError(f"The server cannot open files: {error.strerror}") from error
    return "the file is missing" if error.errno == errno.ENOENT else f"unreadable: {error.strerror}"
