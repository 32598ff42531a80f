"""The source for WebDataset shards."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline_loader.sources.base import Rows, SourceContext, TableColumn, short_digest
from feedline_loader.sources.files.names import display_name
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.shards.source import ShardSource
from feedline_loader.sources.shards.tar import member_name
from feedline_loader.sources.webdataset import values
from feedline_loader.sources.webdataset.columns import (
    DEFAULT_LABEL_COLUMNS,
    KEY_COLUMN,
    Columns,
    Origin,
)
from feedline_loader.sources.webdataset.index import MemberIndex, member_size_error
from feedline_loader.sources.webdataset.labels import IndexedLabels, StoredLabels
from feedline_loader.sources.webdataset.samples import WEBDATASET, split_name
from feedline_protocol.errors import SampleError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import WebDataset


class WebDatasetSource(ShardSource):
    index: MemberIndex

    def __init__(self, spec: WebDataset, context: SourceContext) -> None:
        shards = ShardList(spec.path, WEBDATASET, context)
        index = MemberIndex(shards, [spec.label_key] if spec.label_key else DEFAULT_LABEL_COLUMNS)
        super().__init__(index)
        self._check_sizes(context.limits.max_record_bytes)
        self._columns = Columns(spec, index)
        self.layout = self._columns.describe()
        # No digests: the index does not hold these values, and the content digest has their sizes.
        dtypes = self._columns.dtypes()
        self.table_columns = {name: TableColumn(dtype, "") for name, dtype in dtypes.items()}
        self.classes, self.num_classes = spec.classes, len(spec.classes or ()) or None
        self._labels, self._has_float_labels = None, False
        label = self._columns.aliases.get("label")
        if label and label.name in index.metadata.other_labels:
            stored = StoredLabels(index, label.name)
            self.num_classes = self.num_classes or stored.num_classes
            self.is_multi_hot, self.labels_are_sets = stored.is_multi_hot, stored.are_sets
            self._has_float_labels = stored.are_floats
        elif label and index.labels(label.name):
            self._labels = IndexedLabels(index, label.name, spec.classes, self.names)
            self.classes, self.num_classes = self._labels.classes, self._labels.num_classes
            self.labels_are_names = self._labels.are_names
            self.warnings = [*self.warnings, *self._labels.warnings]
            if self.classes and not self._columns.get("class_name"):
                self.derived_columns = ["class_name"]
        if count := index.metadata.unreadable_members:
            warning = (
                f"{count:,} member(s) of {shards.title} are symbolic links or sparse files, and "
                "are left out. Write the shards with `tar --dereference`, and without `--sparse`"
            )
            self.warnings = [*self.warnings, warning]
        self.listing_digest = index.listing_digest(index.arrays["listing digests"].data)
        self.content_digest = short_digest(index.arrays["content digests"].data)

    def columns(self) -> list[str]:
        return [*self._columns.names(), *self.derived_columns]

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column in (KEY_COLUMN, *self.derived_columns) or self._columns.get(column):
            return True
        if optional:
            return False
        raise self._columns.missing_error(column)

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows, origins = Rows({}), {}
        for column in columns:
            if column == "label" and self._labels:
                rows.columns[column] = self._labels.take(ids, rows.errors)
            elif column in self.derived_columns and self._labels:
                rows.columns[column] = self._labels.class_names(ids, rows.errors)
            elif column == KEY_COLUMN:
                rows.columns[column] = self._read_keys(ids, rows.errors)
            elif origin := self._columns.get(column):
                origins[column] = origin
            else:
                raise self._columns.missing_error(column)
        wanted = list(dict.fromkeys(origin.extensions for origin in origins.values()))
        members = self._read_members(ids, wanted, rows.errors) if wanted else {}
        documents: dict[tuple[str, int], Any] = {}
        for column, origin in origins.items():
            stored, sizes = members[origin.extensions]
            if values.is_binary(origin.extensions[0]):
                rows.columns[column], rows.image_sizes[column] = stored, sizes
            else:
                rows.columns[column] = self._parse(origin, stored, documents, rows.errors)
        if self._has_float_labels and "label" in columns:
            rows.columns["label"] = [
                label.astype(np.float32) if isinstance(label, np.ndarray) else label
                for label in rows.columns["label"]
            ]
        return rows

    def _read_members(
        self, ids: Ids, wanted: list[tuple[str, ...]], errors: dict[int, str]
    ) -> dict[tuple[str, ...], tuple[Any, Ids]]:
        """Each row's bytes and image size for each item of `wanted`, read in one call."""
        spans = [self.index.spans(ids, extensions) for extensions in wanted]
        rows, offsets, lengths = map(np.concatenate, zip(*spans, strict=True))
        contents = self.files.read(self.index.shards_of(ids[rows]), offsets, lengths, rows)
        for span, reason in contents.errors.items():
            errors.setdefault(int(rows[span]), reason)
        members, end = {}, 0
        for extensions, (present, _, _) in zip(wanted, spans, strict=True):
            start, end = end, end + len(present)
            stored, sizes = contents.values[start:end], np.zeros((len(ids), 2), np.int64)
            sizes[present] = contents.image_sizes[start:end]
            if len(present) < len(ids):
                by_row = dict(zip(present.tolist(), stored, strict=True))
                stored = [by_row.get(row) for row in range(len(ids))]
            members[extensions] = stored, sizes
        return members

    def _parse(
        self,
        origin: Origin,
        stored: list[memoryview | None],
        documents: dict[tuple[str, int], Any],
        errors: dict[int, str],
    ) -> list[Any]:
        """`documents` keeps each parsed JSON member for the batch's other columns."""
        extension, parsed = origin.extensions[0], [None] * len(stored)
        kinds = self.index.metadata.json_kinds.get(origin.name, 0)
        for row, data in enumerate(stored):
            try:
                if data is not None and origin.json_path:
                    if (extension, row) not in documents:
                        documents[extension, row] = values.parse_json(data)
                    value = values.find_value(documents[extension, row], origin.json_path)
                    parsed[row] = values.json_value(value, kinds)
                elif data is not None:
                    parsed[row] = values.member_value(extension, data)
            except SampleError as error:
                errors.setdefault(row, f"its {extension!r} member {error}")
        return parsed

    def _read_keys(self, ids: Ids, errors: dict[int, str]) -> list[Any]:
        """Keys would double the size of the index, so they are read from the members' headers."""
        starts = self.index.starts(ids)
        contents = self.files.read(self.index.shards_of(ids), starts, self.index.header_sizes(ids))
        keys: list[Any] = []
        for row, headers in enumerate(contents.values):
            parts = split_name(member_name(bytes(headers or b"")))
            keys.append(parts and display_name(parts[0]))
            if not parts:
                errors.setdefault(row, contents.errors.get(row, "its tar header is corrupt"))
        return keys

    def _check_sizes(self, limit: int) -> None:
        for extension in self.index.metadata.extensions:
            largest = (sizes := self.index.sizes(extension)).argmax()
            if (size := int(sizes[largest])) > limit:
                name = os.fsdecode(self.names(np.array([largest]))[0])
                raise member_size_error(f"{extension!r} of the sample {name!r}", size, limit)
