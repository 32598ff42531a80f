"""A data set with one file a sample, whether a folder, a list or the recipe named them."""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from feedline_loader.roots import Roots
from feedline_loader.sources.accents import however_composed
from feedline_loader.sources.base import Column, Rows, Source, SourceContext
from feedline_loader.sources.file_index import INDEX_VERSION, FileIndex
from feedline_loader.sources.file_names import as_text
from feedline_loader.sources.index_cache import cached_arrays
from feedline_loader.sources.stamps import is_unchanged
from feedline_protocol.errors import AccessError, LimitError, ServerError, SourceError
from feedline_protocol.keyed import Ids

FIRST_PATHS = 100
"""A list is refused when none of so many paths at its start exists."""

# Checkpoints hold the content digest, so these must never change.
_MEASURE_ALL_UP_TO = 4096
_MEASURED_OF_MORE = 1024

_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class FileSource(Source):
    def __init__(self, title: str, folder: Path, index: FileIndex, context: SourceContext) -> None:
        """`folder` is the real path that relative names start from."""
        self._title = title
        self._folder = os.fsencode(folder).rstrip(b"/")
        self._index = index
        self._roots = context.roots
        self._limits = context.limits
        self.count = len(index)
        self.classes = index.summary.classes
        self.num_classes = index.summary.num_classes
        self.has_flags = index.summary.has_flags
        self.warnings = index.summary.warnings
        self.listing_digest = index.summary.listing_digest
        self.content_digest = self._measure_content()
        self._columns = ["image", "mask", "path"] if index.masks else ["image", "path"]
        if index.labels is not None:
            self._columns += ["label", "class_name"] if self.classes else ["label"]

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column in self._columns or optional:
            return column in self._columns
        message = f"{self._title} has no column {column!r}. It has: {', '.join(self._columns)}"
        if column == "label":
            message += (
                ". For labels, put the images in one folder a class, or list them with labels"
            )
        elif column == "mask":
            message += ". For masks, list them beside the images, or pass masks="
        raise SourceError(message)

    def names(self, ids: Ids) -> list[bytes]:
        return self._index.names(ids)

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows = Rows({})
        labels = self._index.labels
        for column in columns:
            self.require(column)
            if column == "image":
                rows.columns[column] = self._read_files(self.names(ids), rows.errors)
            elif column == "mask":
                rows.columns[column] = self._read_masks(ids, rows.errors)
            elif column == "path":
                rows.columns[column] = [as_text(name) for name in self.names(ids)]
            elif labels is not None:
                values = labels.take(ids)
                rows.columns[column] = values if column == "label" else self._class_names(values)
        return rows

    def is_current(self) -> bool:
        try:
            return _is_fresh(self._index, self._roots) and (
                self._measure_content() == self.content_digest
            )
        except AccessError:
            return False

    def check_first_paths(self, base: Path) -> None:
        """Refuse a list whose paths start from some other folder."""
        names = self.names(np.arange(min(self.count, FIRST_PATHS)))
        if any(self._size(name) >= 0 for name in names):
            return
        cure = "Pass root= with the folder that the paths are relative to"
        if names[0].startswith(b"/"):
            cure = "Correct the paths, or make them relative and pass root= with their folder"
        elif is_file(self._roots, base / os.fsdecode(names[0])):
            cure = f"The paths are relative to {str(base)!r}: pass root={str(base)!r}"
        raise SourceError(
            f"{self._title}: none of the first {len(names)} paths is a file. {as_text(names[0])!r} "
            f"was looked for at {as_text(self._path(names[0]))!r}. {cure}"
        )

    def _path(self, name: bytes) -> bytes:
        if name.startswith(b"/"):
            return name
        folder = self._folder
        # The folder is a real path, so its parents are known without asking the file system.
        while name.startswith(b"../"):
            folder, name = folder.rpartition(b"/")[0], name[3:]
        return folder + b"/" + name

    def _read_masks(self, ids: Ids, errors: dict[int, str]) -> list[bytes]:
        names = self._index.mask_names(ids)
        faults: dict[int, str] = {}
        contents = self._read_files(names, faults)
        for row, fault in faults.items():
            errors.setdefault(row, f"its mask {as_text(names[row])!r}: {fault}")
        return contents

    def _read_files(self, names: list[bytes], errors: dict[int, str]) -> list[bytes]:
        contents = [b""] * len(names)
        room = self._limits.max_batch_bytes
        for row, name in enumerate(names):
            try:
                descriptor, status = however_composed(
                    self._roots.open_with_status, self._path(name), self._roots
                )
                try:
                    size = status.st_size
                    if size > self._limits.max_record_bytes:
                        errors[row] = (
                            f"the file has {size:,} bytes, above the server's "
                            f"--max-record-bytes of {self._limits.max_record_bytes:,}"
                        )
                        continue
                    if (room := room - size) < 0:
                        raise LimitError(
                            "The files of one batch are above the server's --max-batch-bytes "
                            f"of {self._limits.max_batch_bytes:,}. Use smaller batches, or raise it"
                        )
                    data = os.read(descriptor, size)
                    while len(data) < size and (more := os.read(descriptor, size - len(data))):
                        data += more
                    contents[row] = data
                finally:
                    os.close(descriptor)
            except OSError as error:
                if error.errno in _NOT_THE_FILES_FAULT:
                    raise ServerError(f"The server cannot open files: {error.strerror}") from error
                missing = error.errno == errno.ENOENT
                errors[row] = "the file is missing" if missing else f"unreadable: {error.strerror}"
        return contents

    def _class_names(self, labels: Column) -> list[str]:
        classes = self.classes or ()
        if self.has_flags:
            labels = [np.flatnonzero(row == 1) for row in labels]
        return [", ".join(classes[label] for label in row.reshape(-1)) for row in labels]

    def _size(self, name: bytes) -> int:
        try:
            status = however_composed(self._roots.stat, self._path(name), self._roots)
        except OSError:
            return -1
        return status.st_size if stat.S_ISREG(status.st_mode) else -1

    def _measure_content(self) -> str:
        measured = self.count if self.count <= _MEASURE_ALL_UP_TO else _MEASURED_OF_MORE
        ids = np.arange(measured, dtype=np.int64) * self.count // measured
        names = self.names(ids) + self._index.mask_names(ids)
        sizes = np.array([self._size(name) for name in names], "<i8")
        return hashlib.sha256(sizes.tobytes()).hexdigest()[:16]


def is_file(roots: Roots, path: str | Path) -> bool:
    """For weighing a guess. What lies outside the roots counts as absent."""
    try:
        return stat.S_ISREG(however_composed(roots.stat, os.fsencode(path), roots).st_mode)
    except (OSError, AccessError):
        return False


def cached_index(context: SourceContext, key: str, build: Callable[[], FileIndex]) -> FileIndex:
    arrays = cached_arrays(
        context.cache_dir,
        # Which links may be followed depends on the roots.
        f"files {INDEX_VERSION} {context.roots.paths} {key}",
        lambda: build().to_arrays(),
        lambda arrays: _is_fresh(FileIndex.from_arrays(arrays), context.roots),
    )
    return FileIndex.from_arrays(arrays)


def _is_fresh(index: FileIndex, roots: Roots) -> bool:
    return all(is_unchanged(roots, path, stamp) for path, stamp in index.summary.stamps.items())
