"""`Items`: a table that is written in the recipe itself."""

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.files.source import FileSource
from feedline_loader.sources.files.table import Table
from feedline_protocol.sources import Items


def open_items(spec: Items, context: SourceContext) -> FileSource:
    table = Table("Items, labels[{}]".format, spec.paths, spec.labels, spec.masks)
    folder = context.roots.resolve(context.locate(spec.root or ""))
    return FileSource("Items", folder, table.index(spec.classes, {}), context)
