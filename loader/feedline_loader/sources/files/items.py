"""`Items`: a table that is written in the recipe itself."""

from feedline_loader.sources.base import Column, SourceContext
from feedline_loader.sources.files.source import FileSource
from feedline_loader.sources.files.table import Table
from feedline_protocol.sources import Items


def open_items(spec: Items, context: SourceContext) -> FileSource:
    columns: dict[str, Column] = {name: list(rows) for name, rows in (spec.columns or {}).items()}
    table = Table("Items, labels[{}]".format, spec.paths, spec.labels, spec.masks, columns)
    folder = context.roots.resolve(context.locate(spec.root or ""))
    return FileSource("Items", folder, table.index(spec.classes, {}), context)
