"""Telling from a source whether `presets.detection` reads annotation files or TFRecord features."""

from pathlib import Path
from typing import Any

import msgspec

from feedline_protocol.errors import RecipeError
from feedline_protocol.sources import (
    BOX_SOURCE_BY_SUFFIX,
    VOC,
    VOC_FOLDERS,
    Auto,
    BoxSource,
    BoxTable,
    ListFile,
    Mix,
    Source,
)


def as_box_source(source: Source, table_options: dict[str, Any]) -> Source | None:
    """The source as one that has the columns of `BoxSource`, or None if it is of another kind."""
    if isinstance(source, Mix):
        parts = [as_box_source(part, table_options) for part in source.sources]
        if any(parts) and not all(parts):
            raise RecipeError(
                "A Mix for detection cannot join annotation files with other sources."
            )
        return msgspec.structs.replace(source, sources=tuple(parts)) if all(parts) else None
    if isinstance(source, Auto | ListFile):
        path = Path(source.path)
        is_voc = all((path / name).is_dir() for name in VOC_FOLDERS)
        kind = VOC if is_voc else BOX_SOURCE_BY_SUFFIX.get(path.suffix.lower())
        if kind is None or (isinstance(source, ListFile) and kind is not BoxTable):
            return None
        options = msgspec.structs.asdict(source)
        shared = {name: options[name] for name in kind.__struct_fields__[1:] if name in options}
        return kind(source.path, **shared | (table_options if kind is BoxTable else {}))
    return source if isinstance(source, BoxSource) else None
