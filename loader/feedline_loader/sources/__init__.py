"""Opens the data set that a recipe describes. Each format has its own module or package.

To add a format, write one module with a function that returns a `base.Source`, and register it
with one line in `_OPENERS`, under its spec class from `feedline_protocol.sources`.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from feedline_loader.sources.archive.paths import split_archive_path
from feedline_loader.sources.archive.source import open_folder_or_archive
from feedline_loader.sources.arrays.source import ArraySource
from feedline_loader.sources.auto import detect_source
from feedline_loader.sources.base import Source, SourceContext
from feedline_loader.sources.dataset import DatasetSource
from feedline_loader.sources.detection.coco import open_coco
from feedline_loader.sources.detection.table import open_box_table
from feedline_loader.sources.detection.voc import open_voc
from feedline_loader.sources.detection.yolo import open_yolo
from feedline_loader.sources.file_kinds import raise_if_other_kind
from feedline_loader.sources.files.items import open_items
from feedline_loader.sources.listfile.metadata import open_with_metadata
from feedline_loader.sources.listfile.source import open_list
from feedline_loader.sources.mix import open_mix
from feedline_loader.sources.parquet import open_parquet
from feedline_loader.sources.sampling.classes import keep_classes
from feedline_loader.sources.sampling.values import ValueReader
from feedline_loader.sources.tfrecord.source import TFRecordSource
from feedline_loader.sources.webdataset.source import WebDatasetSource
from feedline_protocol import sources as specs
from feedline_protocol.errors import SourceError

__all__ = ["Source", "SourceContext", "open_source"]

_Opener = Callable[[Any, SourceContext], Source]

_OPENERS: dict[type[specs.BaseSource], _Opener] = {
    specs.Arrays: ArraySource,
    specs.BoxTable: open_box_table,
    specs.COCO: open_coco,
    specs.Dataset: DatasetSource,
    specs.Folder: open_folder_or_archive,
    specs.Items: open_items,
    specs.ListFile: open_list,
    specs.Mix: lambda spec, context: open_mix(spec, context, open_source),
    specs.Parquet: open_parquet,
    specs.TFRecord: TFRecordSource,
    specs.VOC: open_voc,
    specs.WebDataset: WebDatasetSource,
    specs.YOLO: open_yolo,
}


def open_source(spec: specs.Source, context: SourceContext) -> Source:
    """Open the whole data set. The caller applies `spec.split`."""
    try:
        spec, opener = _find_opener(spec, context)
        # A source of boxes chooses among each image's boxes, so it applies `keep_classes` itself.
        if not spec.keep_classes or isinstance(spec, specs.BoxSource):
            return opener(spec, context)
        whole = opener(msgspec.structs.replace(spec, keep_classes=None), context)
        try:
            return keep_classes(ValueReader(whole, spec, context), spec.keep_classes)
        except BaseException:
            whole.close()
            raise
    except SourceError:
        _raise_if_in_archive(spec, context)
        if isinstance(spec, specs.ListFile):
            raise_if_other_kind(context.locate(spec.path), context.roots, "a list file")
        raise
    except OSError as error:
        _raise_if_in_archive(spec, context)
        if isinstance(spec, specs.Folder) and isinstance(error, NotADirectoryError):
            raise_if_other_kind(context.locate(spec.path), context.roots, "a folder")
        subject = repr(os.fsdecode(error.filename)) if error.filename else "The data set"
        if isinstance(error, FileNotFoundError):
            raise SourceError(
                f"{subject} does not exist. Check the path; a relative path starts at "
                f"{str(context.base)!r}"
            ) from error
        raise SourceError(f"{subject} cannot be read: {error.strerror}") from error


def _raise_if_in_archive(spec: specs.Source, context: SourceContext) -> None:
    """Call this once opening has failed. Only `Folder` reads what is inside an archive."""
    if isinstance(spec, specs.Auto | specs.Folder):
        return
    for option in ("path", "root"):
        if isinstance(path := getattr(spec, option, None), str):
            try:
                found = split_archive_path(context.locate(path), context.roots)
            except OSError:  # The caller's own error says more.
                return
            if found and (found.folder or option == "root"):
                raise SourceError(
                    f"{type(spec).__name__}: {option}={path!r} leads into an archive, and only "
                    f"Folder reads inside archives. Unpack {found.file.name!r} first"
                ) from None


def _find_opener(spec: specs.Source, context: SourceContext) -> tuple[specs.Source, _Opener]:
    """The spec, with `Auto` replaced by the detected source, and the function that opens it."""
    if isinstance(spec, specs.Auto):
        found = detect_source(spec, context)
        if isinstance(found, specs.ListFile) and found.path != spec.path:
            return spec, partial(open_with_metadata, found)
        spec = msgspec.structs.replace(found, keep_classes=spec.keep_classes)
    return spec, _OPENERS[type(spec)]
