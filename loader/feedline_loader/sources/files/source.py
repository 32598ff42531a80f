"""The source behind `Folder`, `ListFile` and `Items`, which differ only in how they are indexed."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.base import Column, Rows, Source, SourceContext, short_digest
from feedline_loader.sources.files.index import FileIndex
from feedline_loader.sources.files.names import display_name, is_image_name
from feedline_loader.sources.files.reader import file_size, file_sizes, is_file, read_files
from feedline_loader.sources.files.watch import FolderWatch
from feedline_loader.storage.object_store.urls import ABSOLUTE_PREFIXES, is_url
from feedline_loader.storage.roots import Roots
from feedline_loader.storage.versions import are_unchanged
from feedline_protocol.errors import AccessError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.ops import Boxes

PROBED_PATHS = 100
"""How many of the first paths of a list file or `Items` are checked. At least one must exist."""

# The content digest hashes the sizes of all files of a small data set, or of a subset of a large
# one. Checkpoints store the digest, so these numbers must never change.
_MAX_FULLY_MEASURED = 4096
_MEASURED_SUBSET = 1024

# A large bucket listing is reused for a while. Otherwise every rank (training process) that opens
# the data set would wait for a new listing.
_LARGE_LISTING_SAMPLES = 10_000
_LARGE_LISTING_TTL_SECONDS = 600

_NOT_IN_FOLDER = (*ABSOLUTE_PREFIXES, b"../")

_MISSING_COLUMN_HINTS = {
    "label": ". For labels, put the images in one folder per class, or list them with labels. "
    "A ListFile takes label_column=, or label_from='folder'",
    "mask": ". For masks, add a column of their paths to a list file, or pass masks=",
    Boxes().columns[0]: ". Only TFRecord has it. For annotation files, give presets.detection a "
    "source such as COCO(...), VOC(...), YOLO(...) or BoxTable(...)",
}


def _describe(index: FileIndex) -> str:
    names = [name for name in index.columns if name not in index.metadata.aliases]
    others = ", ".join(f"{name} ({index.columns[name].dtype})" for name in names)
    return f"{index.metadata.layout} {f'Other columns: {others}.' if others else ''}".strip()


class FileSource(Source):
    """A data set with one file per sample.

    `title` names the source in messages, and `folder` is the real path that relative names start
    from. `trees` are the folders that were scanned for the index; `snapshot` has their listings.
    """

    _folder_option = "root"
    """The option that sets `folder`, for messages."""

    def __init__(
        self,
        title: str,
        folder: Path,
        index: FileIndex,
        context: SourceContext,
        trees: Sequence[Path] = (),
        snapshot: Roots | None = None,
    ) -> None:
        self._title, self.index, self._context = title, index, context
        self._trees, self._listed_at = trees, time.monotonic()
        self._folder = os.fsencode(folder).rstrip(b"/")
        self.folder = os.fsencode(folder)
        self.count = index.count
        self.classes = index.metadata.classes
        self.num_classes = index.metadata.num_classes
        self.is_multi_hot = index.metadata.is_multi_hot
        self.labels_are_names = index.metadata.labels_are_names
        self.warnings = index.metadata.warnings
        self.label_warning = index.metadata.label_warning
        self.listing_digest = index.metadata.listing_digest
        self.labels_are_sets = index.metadata.labels_are_sets
        self.table_columns = index.metadata.table_columns
        sizes = self._measure(snapshot or context.roots)
        self.content_digest = short_digest(sizes.data)
        # The sizes of the masks, if any, follow those of the images.
        columns = ("image", "mask") if index.has_masks else ("image",)
        means = sizes.clip(0, context.limits.max_record_bytes).reshape(len(columns), -1).mean(1)
        self._mean_sizes = dict(zip(columns, map(math.ceil, means), strict=True))
        self._columns = [*columns, "path"]
        if index.labels is not None:
            self._columns += ["label", "class_name"] if self.classes else ["label"]
        self._columns += [name for name in index.columns if name not in index.metadata.aliases]
        self.derived_columns = [
            name
            for name in ("path", "class_name")
            if name in self._columns and name not in index.columns
        ]
        self._readable = {*self._columns, *index.metadata.aliases}
        self.layout = _describe(index)
        if not trees:  # The paths come from the user, not from a scan, so they may be wrong.
            self._check_first_paths()
        self._watch = self._watch_folders()

    def columns(self) -> list[str]:
        return list(self._columns)

    def require(self, column: str, *, optional: bool = False) -> bool:
        # A default must not silently replace a column whose heading differs only in case.
        is_misspelt = column not in _MISSING_COLUMN_HINTS and any(
            name.lower() == column.lower() for name in self._readable
        )
        if column in self._readable or (optional and not is_misspelt):
            return column in self._readable
        raise SourceError(
            f"{self._title} has no column {column!r}. It has: {', '.join(self._columns)}"
            + _MISSING_COLUMN_HINTS.get(column, "")
        )

    def names(self, ids: Ids) -> list[bytes]:
        return self.index.names(ids)

    def image_paths(self, ids: Ids) -> list[str] | None:
        return [os.fsdecode(self._full_path(name)) for name in self.names(ids)]

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows = Rows({})
        for column in columns:
            self.require(column)
            if column == "image":
                rows.names = self.names(ids)
                self._read_files(column, rows.names, rows, rows.errors)
            elif column == "mask":
                self._read_masks(ids, rows)
            elif column in self.index.columns:
                rows.columns[column] = self.index.columns[column].take(ids)
            elif column == "path" or self.index.metadata.aliases.get(column, 0) is None:
                rows.columns[column] = [display_name(name) for name in self.names(ids)]
            elif self.index.labels is not None:
                rows.columns[column] = self._from_labels(column, self.index.labels.take(ids))
        if self._watch and "image" in columns:
            # Check after reading, so that folders swapped during the read are noticed too.
            self._watch.check()
        return rows

    def is_current(self) -> bool:
        is_recent = time.monotonic() - self._listed_at < _LARGE_LISTING_TTL_SECONDS
        if is_recent and self.count > _LARGE_LISTING_SAMPLES and any(map(is_url, self._trees)):
            return True
        try:
            if self._watch:
                self._watch.check()
            roots = self._context.roots.snapshot(*self._trees)
            same_listing = are_unchanged(roots, self.index.metadata.versions)
            if same_listing and self._hash_sizes(roots) == self.content_digest:
                self._listed_at = time.monotonic()
                return True
        except (AccessError, FileNotFoundError, SourceError):
            pass
        return False

    def is_intact(self) -> bool:
        try:
            return self._hash_sizes(self._context.roots) == self.content_digest
        except AccessError:
            return False

    def _watch_folders(self) -> FolderWatch | None:
        if self.index.labels is None:
            return None
        ids = self._measured_ids()
        if self._trees:  # Add each class's first sample, so that every class is watched.
            labels = self.index.labels.values
            ids = np.union1d(ids, np.flatnonzero(labels[1:] != labels[:-1]) + 1)
        paths = [path for path in map(self._full_path, self.names(ids)) if not is_url(path)]
        return FolderWatch(self._context.roots, paths) if paths else None

    def _check_first_paths(self) -> None:
        """Raise if none of the first paths exists, which usually means that `root` is wrong."""
        roots, base = self._context.roots, self._context.base
        names = self.names(np.arange(min(self.count, PROBED_PATHS)))
        if any(file_size(roots, self._full_path(name)) >= 0 for name in names):
            return
        option = self._folder_option
        hint = f"Pass {option}= with the folder that the paths are relative to"
        if not is_image_name(display_name(names[0])):
            hint += ", or for a list of ids a path_template= such as 'train/{0}.jpg'"
        if names[0].startswith(ABSOLUTE_PREFIXES):
            hint = f"Correct the paths, or make them relative and pass {option}= with their folder"
        elif is_file(roots, base / os.fsdecode(names[0])):
            hint = f"The paths are relative to {str(base)!r}: pass {option}={str(base)!r}"
        raise SourceError(
            f"{self._title}: none of the first {len(names)} paths is a file. "
            f"{display_name(names[0])!r} was looked for at "
            f"{display_name(self._full_path(names[0]))!r}. {hint}"
        )

    def _full_path(self, name: bytes) -> bytes:
        if name.startswith(ABSOLUTE_PREFIXES):
            return name
        folder = self._folder
        # The folder is a real path, so its parents are known without asking the file system.
        while name.startswith(b"../"):
            folder, name = folder.rpartition(b"/")[0], name[3:]
        return folder + b"/" + name

    def _read_masks(self, ids: Ids, rows: Rows) -> None:
        names = self.index.mask_names(ids)
        mask_errors: dict[int, str] = {}
        self._read_files("mask", names, rows, mask_errors)
        for row, reason in mask_errors.items():
            rows.errors.setdefault(row, f"its mask {display_name(names[row])!r}: {reason}")

    def _read_files(
        self, column: str, names: list[bytes], rows: Rows, errors: dict[int, str]
    ) -> None:
        prefix, context = self._folder + b"/", self._context
        paths = [
            self._full_path(name) if name.startswith(_NOT_IN_FOLDER) else prefix + name
            for name in names
        ]
        rows.columns[column], rows.image_sizes[column] = read_files(
            paths, self._mean_sizes[column], context.roots, context.limits, errors
        )

    def _from_labels(self, column: str, labels: Column) -> Column:
        """The column `label` or `class_name`, or the table's column that they were made from."""
        if (position := self.index.metadata.aliases.get(column)) is None:
            return labels if column == "label" else self._class_names(labels)
        if isinstance(labels, np.ndarray) and labels.ndim == 2 and position >= 0:
            labels = labels[:, position]
        return self._class_names(labels) if self.labels_are_names else labels

    def _class_names(self, labels: Column) -> list[str]:
        assert self.index.labels is not None
        return [self.index.labels.names(label, self.classes or ()) for label in labels]

    def _measured_ids(self) -> Ids:
        measured = self.count if self.count <= _MAX_FULLY_MEASURED else _MEASURED_SUBSET
        return np.arange(measured, dtype=np.int64) * self.count // measured

    def _hash_sizes(self, roots: Roots) -> str:
        return short_digest(self._measure(roots).data)

    def _measure(self, roots: Roots) -> NDArray[np.int64]:
        ids = self._measured_ids()
        names = self.names(ids) + self.index.mask_names(ids)
        return np.array(file_sizes(roots, list(map(self._full_path, names))), "<i8")
