"""The source for Parquet files."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline_loader.sources.base import Column, Rows, SourceContext, TableColumn
from feedline_loader.sources.files.names import display_name
from feedline_loader.sources.files.reader import read_files
from feedline_loader.sources.parquet.chunks import ChunkReader
from feedline_loader.sources.parquet.format import PARQUET, split_names
from feedline_loader.sources.parquet.index import ParquetIndex
from feedline_loader.sources.parquet.labels import LabelColumn
from feedline_loader.sources.parquet.layout import find_layout
from feedline_loader.sources.shards.braces import has_braces
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.shards.source import ShardSource
from feedline_loader.storage.object_store.urls import ABSOLUTE_PREFIXES
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import Parquet

_TYPICAL_FILE_BYTES = 200_000
# Two windows of this size fit in the default --window-memory. The order of samples depends on it,
# so it must never change.
_DEFAULT_WINDOW_BYTES = 1536 << 20


class ParquetSource(ShardSource):
    index: ParquetIndex

    def __init__(self, spec: Parquet, context: SourceContext) -> None:
        shards = ShardList(spec.path, PARQUET, context)
        split_warnings = list(_check_splits(spec, shards))
        super().__init__(index := ParquetIndex(shards))
        self._context = context
        self.reader = ChunkReader(index, self.files)
        self.table = find_layout(spec, index, self._first_value)
        folder = shards[0].path.parents[shards[0].name.count("/")]
        self.root = context.roots.resolve(
            folder if spec.root is None else context.locate(spec.root)
        )
        """The folder that relative paths of images start from."""
        self.labels = None
        self.classes, self.num_classes = spec.classes, None
        self.warnings = [*self.warnings, *split_warnings]
        if column := self.table.roles.get("label"):
            self.labels = LabelColumn(column, spec.classes, index, self.reader, self.names)
            labels, self.classes = self.labels.labels, self.labels.classes
            self.num_classes = labels.num_classes()
            self.is_multi_hot, self.labels_are_names = labels.is_multi_hot, labels.are_names
            self.labels_are_sets = labels.are_sets
            self.warnings = [*self.warnings, *self.labels.warnings]
        self.num_classes = len(self.classes) if self.classes else self.num_classes
        self.listing_digest = index.listing_digest(
            *self.labels.digest_parts() if self.labels else ()
        )
        self.content_digest = index.content_digest()
        self.run_starts = index.group_starts[:-1]
        if image_bytes := self._image_bytes():
            self.prefers_window = True
            self.max_default_window = max(1, _DEFAULT_WINDOW_BYTES * self.count // image_bytes)
        stored = {*self.table.names, *self.table.roles}
        self.derived_columns = [name for name in self.columns() if name not in stored]
        self.layout = self._describe()
        # The content digest covers every column already.
        self.table_columns = {
            name: TableColumn(leaf.dtype.name if leaf.is_number else "str", "")
            for name, leaf in index.leaves.items()
            if not leaf.is_bytes and name not in ("image", "label", "mask")
        }

    def columns(self) -> list[str]:
        roles = self.table.roles
        others = [name for name in self.table.names if name not in roles.values()]
        names = ["class_name"] if self.labels and self.classes else []
        return list(dict.fromkeys([*roles, "path", *names, *others]))

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column in self.table.names or column in self.columns():
            for stored in self._stored_columns(column):
                self.reader.check_size(stored)
            return True
        if optional and column not in self.table.ambiguous:
            return False
        has_option = column in ("image", "label", "mask")
        hint = f"Parquet(..., {column}_column=...)" if has_option else "Field(..., column=...)"
        raise SourceError(f"{self.table.describe_missing(column)}. Name one of them with {hint}")

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows = Rows({})
        stored = self.reader.read(ids, self._all_stored_columns(columns), rows.errors)
        for column in columns:
            rows.columns[column] = self._assemble(column, ids, stored, rows.errors)
        return rows

    def with_window(self, size: int) -> "ParquetSource":
        return self  # Chunks are always read whole.

    def close(self) -> None:
        self.reader.close()
        super().close()

    def _image_bytes(self) -> int:
        """The size of the images that are inside the files."""
        index, image = self.index, self.table.roles.get("image", "")
        if image in index.leaves and index.leaves[image].is_text:
            return 0  # A table of paths may have other bytes, such as checksums.
        sizes = (index.sizes[name] for name, leaf in index.leaves.items() if leaf.is_bytes)
        return sum(size.total_bytes for size in sizes if size.has_values)

    def _all_stored_columns(self, columns: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(name for c in columns for name in self._stored_columns(c)))

    def _stored_columns(self, column: str) -> list[str]:
        """The columns of the files that are read for a column. Of an image's, `bytes` is first."""
        table, index = self.table, self.index
        if column == "label" and self.labels:
            return []
        if (name := table.roles.get(column, column)) in table.image_structs:
            needs_paths = index.may_have_nulls(f"{name}.bytes")
            return [f"{name}.bytes", f"{name}.path"][: 1 + needs_paths]
        if name in index.leaves:
            return [name]
        image = table.roles.get("image", "")
        if column == "path" and image in table.image_structs:
            return [f"{image}.path"]
        return [image] if column == "path" and image and index.leaves[image].is_text else []

    def _assemble(
        self, column: str, ids: Ids, stored: dict[str, list[Any]], errors: dict[int, str]
    ) -> Column:
        names = self._stored_columns(column)
        if column == "path" and column not in self.table.names:
            paths = stored[names[0]] if names else [None] * len(ids)
            return [p or display_name(n) for p, n in zip(paths, self.names(ids), strict=True)]
        if not names:
            assert self.labels is not None
            labels = self.labels.take(ids, errors)
            return labels if column == "label" else self.labels.class_names(labels)
        values, leaf = stored[names[0]], self.index.leaves[names[0]]
        if names[1:] and not leaf.depth:
            return self._read_files(list(values), stored[names[1]], errors)
        if leaf.is_text and column in ("image", "mask") and column in self.table.roles:
            return self._read_files([None] * len(ids), values, errors)
        if not leaf.is_number or leaf.depth:
            return values
        if self.index.may_have_nulls(names[0]):
            # This is the shape of a field's default. The batch drops the axis again.
            return [None if value is None else value.reshape(1) for value in values]
        return np.array([value or 0 for value in values], leaf.dtype)

    def _read_files(
        self, images: list[Any], paths: list[str | None], errors: dict[int, str]
    ) -> list[Any]:
        """Fill in the images that are stored as a path instead of as bytes."""
        wanted = {
            row: path.replace("\\", "/").encode(errors="surrogateescape")
            for row, path in enumerate(paths)
            if images[row] is None and path and "\0" not in path
        }
        if not wanted:
            return images
        folder, context, failures = (
            os.fsencode(self.root).rstrip(b"/"),
            self._context,
            dict[int, str](),
        )
        full = [
            p if p.startswith(ABSOLUTE_PREFIXES) else folder + b"/" + p for p in wanted.values()
        ]
        contents, _ = read_files(full, _TYPICAL_FILE_BYTES, context.roots, context.limits, failures)
        for number, row in enumerate(wanted):
            images[row] = contents[number]
            if reason := failures.get(number):
                errors[row] = f"{display_name(full[number])!r}: {reason}"
        return images

    def _first_value(self, column: str) -> object:
        if self.index.sizes[column].largest_chunk_bytes > self._context.limits.max_record_bytes:
            return None
        return self.reader.read(np.zeros(1, np.int64), [column], {})[column][0]

    def _describe(self) -> str:
        found = ", ".join(f"{role}s in {name!r}" for role, name in self.table.roles.items())
        files, groups = len(self.index.shards), len(self.index.group_starts) - 1
        return (
            f"Parquet, {groups:,} row group{'s' * (groups > 1)} "
            f"in {files:,} file{'s' * (files > 1)}"
            + (f", with {found}." if found else ".")
            + ("" if self.labels else " No labels: label_column= names their column.")
        )


def _check_splits(spec: Parquet, shards: ShardList) -> Iterator[str]:
    """Refuses a folder with several splits, and warns of a glob that matches several."""
    splits = split_names(shard.name for shard in shards)
    if len(splits) < 2 or not isinstance(spec.path, str) or has_braces(spec.path):
        return
    problem = f"{shards.title} holds several splits ({', '.join(map(repr, splits))})"
    if shards.context.roots.is_folder(shards.context.locate(spec.path)):
        example = f"{spec.path.rstrip('/')}/*{'train' if 'train' in splits else splits[0]}*"
        raise SourceError(
            f"{problem}. Name one with a glob such as {example!r}, or list the globs of all that "
            "you want to read together"
        )
    yield f"{problem}, which are read as one data set. To read one split, narrow the glob"
