"""Serves images with their boxes, as files with a table of columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from feedline_loader.sources.base import Rows, SourceContext
from feedline_loader.sources.detection.index import PROBLEM, Annotations, Versions
from feedline_loader.sources.files.index import FileIndex, cached_index
from feedline_loader.sources.files.source import FileSource
from feedline_protocol.errors import SampleError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import COCO, BoxSource

_VERSION = 2
"""Part of the cache key. Increase it when the reading of any format changes."""


class DetectionSource(FileSource):
    def __init__(
        self,
        spec: BoxSource,
        title: str,
        folder: Path,
        context: SourceContext,
        read: Callable[[SourceContext, Versions], Annotations],
        trees: Sequence[Path] = (),
    ) -> None:
        """`read` records in the versions each file and folder that the annotations depend on."""
        snapshot = context.roots.snapshot(*trees)
        scan_context = replace(context, roots=snapshot)

        def build() -> FileIndex:
            versions: Versions = {}
            try:
                return read(scan_context, versions).index(title, spec, spec.keep_empty, versions)
            except (SampleError, OverflowError) as error:
                raise SourceError(f"{title}: {error}") from None

        unsplit = msgspec.structs.replace(spec, split=None)
        index = cached_index(scan_context, f"boxes {_VERSION} {title} {folder} {unsplit!r}", build)
        self._folder_option = "images" if isinstance(spec, COCO) else "root"
        super().__init__(title, context.roots.resolve(folder), index, context, trees, snapshot)
        self._columns.remove(PROBLEM)
        self.layout = index.metadata.layout

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows = super().read(ids, columns)
        problems = self.index.columns[PROBLEM].take(ids)
        rows.errors.update({row: problem for row, problem in enumerate(problems) if problem})
        return rows

    def _watch_folders(self) -> None:
        """The labels do not come from the folders' names."""
