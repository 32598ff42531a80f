"""Scans the folders in an archive as `Folder` scans them on a disk, and reads them in place."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.archive.members import INDEX_VERSION, Archive
from feedline_loader.sources.archive.paths import ArchivePath, split_archive_path
from feedline_loader.sources.archive.tree import ArchiveTree
from feedline_loader.sources.base import Rows, SourceContext
from feedline_loader.sources.files import index as file_index
from feedline_loader.sources.files.folder import (
    SCAN_VERSION,
    FolderScanner,
    MaskFinder,
    open_folder,
)
from feedline_loader.sources.files.index import FileIndex
from feedline_loader.sources.files.names import display_name
from feedline_loader.sources.files.source import FileSource
from feedline_loader.storage.index_cache import Arrays
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import Folder


class _Place(NamedTuple):
    """Where the files of the column `image` or `mask` are."""

    archive: Archive
    path: ArchivePath


def open_folder_or_archive(spec: Folder, context: SourceContext) -> FileSource:
    paths = {
        column: split_archive_path(context.locate(path), context.roots)
        for column, path in (("image", spec.path), ("mask", spec.masks))
        if path
    }
    inside = {column: path for column, path in paths.items() if path}
    if not inside:
        return open_folder(spec, context)
    if inside != paths:
        raise SourceError(
            f"Only one of {spec.path!r} and {spec.masks!r} is in an archive. Keep both the images "
            "and the masks in archives, as in masks='data.zip/masks', or unpack both"
        )
    archives = {file: Archive(file, context) for file in {path.file for path in inside.values()}}
    places = {column: _Place(archives[path.file], path) for column, path in inside.items()}
    return ArchiveSource(spec, places, context)


class ArchiveSource(FileSource):
    """Has the digests of the unpacked folder, so a checkpoint of one also fits the other."""

    def __init__(self, spec: Folder, places: dict[str, _Place], context: SourceContext) -> None:
        self._places = places
        self._archives = list(dict.fromkeys(place.archive for place in places.values()))
        versions = (INDEX_VERSION, SCAN_VERSION, file_index.INDEX_VERSION)
        inputs = [(place.path, place.archive.index.shards[0].version) for place in places.values()]
        key = f"archive {versions} {[path for path, _ in inputs]} {spec.classes} {spec.mask_suffix}"
        stamps = np.array([version for _, version in inputs], np.int64)
        arrays = context.cached(
            key,
            lambda: {"stamps": stamps, **_scan(spec, places, context)},
            lambda stored: np.array_equal(stored["stamps"], stamps),
        )
        self._members = {column: arrays[f"members {column}"] for column in places}
        for column, place in places.items():
            place.archive.check_readable(self._members[column])
        archive, path = places["image"]
        super().__init__(archive.title, path.file, FileIndex(arrays), context, trees=[path.file])
        self.folder = b""
        self.damage = [report for archive in self._archives for report in archive.damage]
        self.warnings = [*self.damage, *self.warnings]

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows = super().read(ids, [column for column in columns if column not in self._places])
        for column in (column for column in self._places if column in columns):
            read = self._places[column].archive.read(self._members[column][ids])
            rows.columns[column], rows.image_sizes[column] = read.values, read.image_sizes
            for row, reason in read.errors.items():
                if column == "mask":
                    name = display_name(self.index.mask_names(ids[row : row + 1])[0])
                    reason = f"its mask {name!r}: {reason}"
                rows.errors.setdefault(row, reason)
        return rows

    def image_paths(self, ids: Ids) -> None:
        return None

    def is_current(self) -> bool:
        return all(archive.index.is_current() for archive in self._archives)

    def is_intact(self) -> bool:
        return all(archive.index.shards.is_intact() for archive in self._archives)

    def close(self) -> None:
        for archive in self._archives:
            archive.close()

    def _watch_folders(self) -> None:
        """Reading an archive already notices any change to it."""

    def _measure(self, roots: Roots) -> NDArray[np.int64]:
        ids = self._measured_ids()
        sizes = [p.archive.sizes(self._members[column][ids]) for column, p in self._places.items()]
        return np.concatenate(sizes).astype("<i8")


def _scan(spec: Folder, places: dict[str, _Place], context: SourceContext) -> Arrays:
    tree, masks = ArchiveTree(*places["image"]), None
    if "mask" in places:
        mask_tree = ArchiveTree(*places["mask"])
        prefix = os.path.relpath(mask_tree.top, tree.top)
        masks = MaskFinder(mask_tree, prefix, spec.mask_suffix)
    index = FolderScanner(tree, context, masks).scan(spec.classes, {})
    arrays = index.arrays | {"members image": tree.members(_paths(index.arrays["names"]))}
    if masks:
        paths = (path.removeprefix(prefix + "/") for path in _paths(index.arrays["masks"]))
        arrays["members mask"] = mask_tree.members(paths)
    return arrays


def _paths(names: NDArray[np.uint8]) -> Iterator[str]:
    return map(os.fsdecode, names.tobytes().split(b"\0")[1:])
