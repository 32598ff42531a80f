"""`Auto`: detects the format of the data set at a path. A new format is a line in `_FORMATS`."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from feedline_loader.sources.archive.paths import is_archive, split_archive_path
from feedline_loader.sources.arrays.files import NUMPY
from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.coco import looks_like_coco
from feedline_loader.sources.detection.voc import looks_like_voc
from feedline_loader.sources.detection.yolo import looks_like_yolo
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.sources.listfile.metadata import find_metadata
from feedline_loader.sources.parquet.format import PARQUET, hub_data_folder
from feedline_loader.sources.shards.braces import has_braces
from feedline_loader.sources.shards.find import without_braces
from feedline_loader.sources.tfrecord.shards import looks_like_tfrecord
from feedline_loader.sources.webdataset.samples import looks_like_webdataset
from feedline_loader.storage.roots import Roots
from feedline_protocol import sources as specs
from feedline_protocol.errors import SourceError

_MAX_PROBED = 32

_SourceType = Callable[..., specs.Source]


class _Format(NamedTuple):
    matches: Callable[[Path, Roots], bool]
    """Whether a file has this format, by its name or its first bytes."""
    source: _SourceType
    is_sharded: bool
    """Whether the source also takes a folder, a glob or a brace pattern of such files."""


# The first match wins. Any other file is a list file, and any other folder is a folder of images.
_FORMATS = (
    # Before Parquet, because img2dataset writes a table of metadata beside each tar shard.
    _Format(looks_like_webdataset, specs.WebDataset, is_sharded=True),
    _Format(PARQUET.matches, specs.Parquet, is_sharded=True),
    _Format(looks_like_tfrecord, specs.TFRecord, is_sharded=True),
    _Format(NUMPY.matches, specs.Arrays, is_sharded=False),
    _Format(looks_like_coco, specs.COCO, is_sharded=False),
    _Format(looks_like_yolo, specs.YOLO, is_sharded=False),
    _Format(is_archive, specs.Folder, is_sharded=False),
)


def detect_source(spec: specs.Auto, context: SourceContext) -> specs.Source:
    path, roots = context.locate(spec.path), context.roots.snapshot()
    try:
        is_folder = stat.S_ISDIR(roots.stat(roots.resolve(path)).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        if split_archive_path(path, roots):
            kind: _SourceType = specs.Folder
        elif has_braces(spec.path) or any(wildcard in spec.path for wildcard in "*?["):
            kind = _detect_pattern(path, roots)
        else:
            raise
    else:
        if is_folder and (name := hub_data_folder(path, roots)):
            return specs.Parquet(
                os.path.join(spec.path, name), split=spec.split, classes=spec.classes
            )
        kind = _detect_folder(path, roots) if is_folder else _detect_file(path, roots)
    if kind is specs.Folder and (metadata := find_metadata(spec, context)):
        return metadata
    return kind(spec.path, split=spec.split, classes=spec.classes)


def _detect_file(path: Path, roots: Roots) -> _SourceType:
    for file_format in _FORMATS:
        if file_format.matches(path, roots):
            return file_format.source
    if is_image_name(path.name):
        raise SourceError(
            f"{str(path)!r} is one image, not a data set. Give its folder, or its path as Items"
        )
    return specs.ListFile


def _detect_pattern(pattern: Path, roots: Roots) -> _SourceType:
    matches = roots.glob(without_braces(pattern, roots)[0])
    if matches and is_image_name(matches[0].name):
        raise SourceError(
            f"{str(pattern)!r} matches images, but a glob can only name shards. "
            "Give the images' folder, or their paths as Items"
        )
    if kind := next((kind for kind, _ in _find_shards(matches, roots)), None):
        return kind
    if matches and any(each.matches(matches[0], roots) for each in _FORMATS):
        raise SourceError(
            f"{str(pattern)!r} matches {matches[0].name!r}, but a glob can only name shards. Give "
            "one file, or join several with Mix([...])"
        )
    return specs.TFRecord  # Reports that nothing matches, or what the files are instead.


def _detect_folder(folder: Path, roots: Roots) -> _SourceType:
    if looks_like_voc(folder, roots):
        return specs.VOC
    listing = roots.listdir(folder)
    files = [name for name in listing.files if not is_junk(name)]
    others = [folder / name for name in sorted(files) if not is_image_name(name)]
    shards = dict(_find_shards(others, roots))
    if not shards:
        return specs.Folder
    subfolders = sorted(name for name in listing.folders if not is_junk(name))
    has_images = len(files) > 2 * len(others) or any(
        any(map(is_image_name, roots.listdir(folder / name).files))
        for name in subfolders[:_MAX_PROBED]
    )
    if not has_images:
        return next(iter(shards))
    if specs.TFRecord in shards:
        raise SourceError(
            f"{str(folder)!r} holds both images and TFRecord shards, such as "
            f"{shards[specs.TFRecord].name!r}. Say which you want with Folder(...) or "
            "TFRecord(...), or give a glob for the shards"
        )
    # A folder of images often holds a table of labels, or the archive that it was unpacked from.
    return specs.Folder


def _find_shards(files: Sequence[Path], roots: Roots) -> Iterator[tuple[_SourceType, Path]]:
    """The source and the first file of each sharded format among the first files."""
    for matches, source, is_sharded in _FORMATS:
        probed = files[:_MAX_PROBED] if is_sharded else ()
        if shard := next((path for path in probed if matches(path, roots)), None):
            yield source, shard
