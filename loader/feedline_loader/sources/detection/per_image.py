"""Reading formats that have an annotation file for each image."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.index import Versions, read_annotation_file
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.versions import MISSING
from feedline_protocol.errors import SampleError

T = TypeVar("T")
_CHUNK = 1024


def parse_files(
    paths: Sequence[Path], parse: Callable[[bytes], T], context: SourceContext, versions: Versions
) -> list[T | str | None]:
    """For each file, what `parse` returns, why the file is bad, or None if it does not exist."""

    def read(path: Path) -> T | str | None:
        try:
            return parse(read_annotation_file(path, context, versions))
        except FileNotFoundError:
            versions[bytes(path)] = MISSING
            return None
        except (SampleError, ValueError, OverflowError) as error:
            return f"its annotation file {path.name!r} is wrong: {error}"

    results: list[T | str | None] = []
    for start in range(0, len(paths), _CHUNK):
        chunk = paths[start : start + _CHUNK]
        results += map_concurrently(read, chunk) if is_url(chunk[0]) else map(read, chunk)
        context.progress("Reading annotations", len(results), len(paths))
    return results
