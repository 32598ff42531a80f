"""A folder in Hugging Face's layout, whose metadata file names its images under `file_name`."""

import os
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from feedline_loader.sources.base import SourceContext, short_digest
from feedline_loader.sources.files.columns import store_columns
from feedline_loader.sources.files.folder import open_folder
from feedline_loader.sources.files.index import INDEX_VERSION, FileIndex, NameBuffer, build_index
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.sources.files.reader import is_file
from feedline_loader.sources.files.source import FileSource
from feedline_loader.sources.listfile import headings
from feedline_loader.sources.listfile.source import open_list
from feedline_loader.storage.index_cache import Arrays
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import Auto, Folder, ListFile


def open_with_metadata(metadata: ListFile, spec: Auto, context: SourceContext) -> FileSource:
    """Class folders keep their samples and order, which saved states rely on, and gain columns.

    If the metadata gives other labels than the folders do, it is read as a list instead.
    """
    listed, path = open_list(metadata, context), context.locate(spec.path)
    # If the metadata has no labels, `find_metadata` has already looked for class folders.
    by_folder = metadata.label_from == "folder"
    if metadata.label_column == () or not (by_folder or _has_class_folders(path, context)):
        return listed
    try:
        folder = open_folder(Folder(spec.path, classes=spec.classes), context)
    except SourceError:  # For example, `classes` names the metadata's labels and not the folders.
        return listed
    # An index's summary holds the digests of its names, labels and columns.
    summaries = (each.index.arrays["summary"].data for each in (listed, folder))
    stamp = np.array(short_digest(*summaries), "S")
    stored = context.cached(
        f"metadata {INDEX_VERSION} {path} {spec.classes}",
        lambda: {"stamp": stamp, **_join(metadata, listed.index, folder.index)},
        is_valid=lambda stored: bool(stored["stamp"] == stamp),
    )
    if "summary" not in stored:
        return listed
    title = f"The folder {str(path)!r}"
    return FileSource(title, context.roots.resolve(path), FileIndex(stored), context, [path])


def _join(metadata: ListFile, table: FileIndex, index: FileIndex) -> Arrays:
    """The folder's `index` with the columns of `table`. Empty if their samples or labels differ."""
    row_of = {name: row for row, name in enumerate(table.names(np.arange(table.count)))}
    names = index.names(np.arange(index.count))
    rows = np.array([row_of.get(name, -1) for name in names])
    assert index.labels
    assert table.labels
    # A list may name a file twice, as for several captions, or in a form that the scan does not.
    is_one_to_one = np.count_nonzero(rows >= 0) == table.count
    if not is_one_to_one or not (
        metadata.label_from == "folder"
        or (rows.min() >= 0 and np.array_equal(table.labels.values[rows], index.labels.values))
    ):
        return {}
    columns = {
        name: [
            cell if row >= 0 else None
            for row, cell in zip(rows, column.take(rows.clip(0)), strict=True)
        ]
        for name, column in table.columns.items()
    }
    return build_index(
        NameBuffer(list(map(os.fsdecode, names))),
        None,
        replace(index.labels, are_names=True),
        index.metadata.classes,
        index.metadata.warnings,
        index.metadata.versions | table.metadata.versions,
        columns=dict(store_columns(columns)),
        layout=f"{index.metadata.layout} {Path(metadata.path).name} adds columns.",
        aliases=table.metadata.aliases,
    ).arrays


def find_metadata(spec: Auto, context: SourceContext) -> ListFile | None:
    """The list of a folder in Hugging Face's layout, which names its images under `file_name`."""
    folder = context.locate(spec.path)
    for name in headings.METADATA_FILES:
        if not is_file(context.roots, folder / name):
            continue
        line = context.roots.read_head(folder / name, 1 << 16).partition(b"\n")[0]
        keys = re.findall(rb'"(\w+)"\s*:' if name.endswith("jsonl") else rb"\w+", line)
        if b"file_name" in keys:
            metadata = ListFile(
                os.path.join(spec.path, name),
                path_column="file_name",
                split=spec.split,
                classes=spec.classes,
            )
            if any(headings.is_label(key.decode()) for key in keys):
                return metadata
            if _has_class_folders(folder, context):
                return msgspec.structs.replace(metadata, label_from="folder")
            return msgspec.structs.replace(metadata, label_column=())
    return None


def _has_class_folders(folder: Path, context: SourceContext) -> bool:
    listing = context.roots.listdir(folder)
    # Folders such as `images` and `conditioning_images` hold the files of different columns.
    classes = [name for name in listing.folders if not is_junk(name) and name.lower() != "images"]
    return len(classes) > 1 and not any(map(is_image_name, listing.files))
