"""`Items`: a table that is written in the recipe itself."""

from feedline_loader.sources.base import Column, SourceContext
from feedline_loader.sources.files.reader import path_encoding
from feedline_loader.sources.files.source import FileSource
from feedline_loader.sources.files.table import Table
from feedline_protocol.sources import Items


def open_items(spec: Items, context: SourceContext) -> FileSource:
    columns: dict[str, Column] = {name: list(rows) for name, rows in (spec.columns or {}).items()}
    folder = context.roots.resolve(context.locate(spec.root or ""))
    locate, encoding = "Items, labels[{}]".format, path_encoding(context.roots, folder)
    table = Table(locate, spec.paths, spec.labels, spec.masks, columns, path_encoding=encoding)
    return FileSource("Items", folder, table.index(spec.classes, {}), context)
