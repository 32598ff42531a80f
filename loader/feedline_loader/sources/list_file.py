"""A text file with a path and its labels on each line."""

import functools
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.file_index import FileIndex, NameBuffer
from feedline_loader.sources.file_names import IMAGE_SUFFIXES
from feedline_loader.sources.files import FIRST_PATHS, FileSource, cached_index, is_file
from feedline_loader.sources.list_labels import LabelTexts
from feedline_loader.sources.list_layout import Layout, find_layout
from feedline_loader.sources.list_paths import tidy_paths
from feedline_loader.sources.list_records import Record, read_lines, split_lines
from feedline_loader.sources.stamps import stamp_before_reading
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import ListFile

_CACHED_FROM_BYTES = 256 << 10
_BATCH = 1 << 15


def open_list(spec: ListFile, context: SourceContext) -> FileSource:
    path = context.base / spec.path
    size = context.roots.stat(context.roots.resolve(path)).st_size
    folder = context.roots.resolve(path.parent if spec.root is None else context.base / spec.root)
    title = f"The list {str(path)!r}"

    def checked_source(index: FileIndex) -> FileSource:
        source = FileSource(title, folder, index, context)
        source.check_first_paths(context.base)
        return source

    def build() -> FileIndex:
        index = _read_list(spec, path, folder, title, context)
        # The layout is a guess while no path exists, and must not outlive the mistake.
        checked_source(index)
        return index

    if size < _CACHED_FROM_BYTES:
        return checked_source(_read_list(spec, path, folder, title, context))
    key = f"list {path} {folder} {msgspec.structs.replace(spec, split=None)!r}"
    return checked_source(cached_index(context, key, build))


def _read_list(
    spec: ListFile, path: Path, folder: Path, title: str, context: SourceContext
) -> FileIndex:
    @functools.lru_cache(maxsize=4096)
    def exists(name: str) -> bool:
        return is_file(context.roots, os.path.join(folder, name.replace("\\", "/")))

    stamp = stamp_before_reading(context.roots, path)
    names, texts = NameBuffer(), LabelTexts(spec, title)
    with open(context.roots.open(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        lines = itertools.islice(read_lines(file, spec.encoding, title), spec.skip_lines, None)
        head = list(itertools.islice((line for line in lines if line[1].strip()), FIRST_PATHS))
        layout = find_layout(head, spec, exists, title)
        lines = itertools.islice(
            read_lines(file, spec.encoding, title), layout.first_line - 1, None
        )
        records = split_lines(lines, layout.rule.delimiter, title)
        for first in records:
            batch = itertools.chain([first], itertools.islice(records, _BATCH))
            _add_samples(batch, layout, spec, title, names, texts)
            context.progress("Reading the list", file.tell(), size)
    if not names.count:
        raise SourceError(f"{title} names no images. A list has a path on each line")
    by_words = layout.rule.delimiter == " " and isinstance(layout.labels, slice)
    labels, classes = texts.finish(split_at_spaces=by_words)
    return FileIndex.build(names, labels, classes, texts.warnings, {os.fsencode(path): stamp})


def _add_samples(
    records: Iterable[Record],
    layout: Layout,
    spec: ListFile,
    title: str,
    names: NameBuffer,
    texts: LabelTexts,
) -> None:
    paths: list[str] = []
    labels: list[str] = []
    counts: list[int] = []
    lines: list[int] = []
    width, path_column = layout.width, layout.rule.column
    columns = range(width)[layout.labels] if isinstance(layout.labels, slice) else layout.labels
    # Nearly all lines of a long list have the usual cells and one label, and need no more care.
    is_plain = len(columns) == 1 and not spec.label_separator and max(path_column, *columns) < width
    plain_width, label_column = (width, columns[0]) if is_plain else (-1, 0)
    for record in records:
        number, _, cells = record
        if (
            len(cells) == plain_width
            and (path := cells[path_column].strip()).lower().endswith(IMAGE_SUFFIXES)
            and (label := cells[label_column].strip())
            and path[0] != "#"
        ):
            labels.append(label)
            counts.append(1)
        else:
            cells = layout.rule.cells(record)
            if not cells or cells == layout.header or layout.rule.is_comment(record, cells):
                continue
            path = layout.rule.path(cells)
            found = _labels_of(cells, layout, spec)
            if not path or "\n" in path or "" in found or _overruns(cells, layout):
                raise SourceError(f"{title}, line {number}: {_fault(cells, path, layout)}")
            labels += found
            counts.append(len(found))
        paths.append(path)
        lines.append(number)
    names.extend(tidy_paths(paths) if paths else [])
    texts.extend(labels, counts, lines)


def _labels_of(cells: list[str], layout: Layout, spec: ListFile) -> list[str]:
    if isinstance(layout.labels, slice):
        found = cells[layout.labels]
        if layout.rule.delimiter == " " and spec.label_type == "name" and found:
            found = [" ".join(found)]
    else:
        found = [cells[at] if at < len(cells) else "" for at in layout.labels]
    if spec.label_separator:
        parts = (part.strip() for cell in found for part in cell.split(spec.label_separator))
        return [part for part in parts if part]
    return found if any(found) else []


def _overruns(cells: list[str], layout: Layout) -> bool:
    """Whether the line goes on where no column is, so that its cells may have shifted."""
    if isinstance(layout.labels, slice):
        return layout.labels.stop == layout.rule.column >= 0 and len(cells) > layout.width
    return layout.header is not None and len(cells) > max(len(layout.header), layout.width)


def _fault(cells: list[str], path: str, layout: Layout) -> str:
    if not path or "\n" in path:
        return f"there is no path in {cells[:8]}. Correct or remove the line"
    if _overruns(cells, layout):
        return (
            f"{cells[:8]} has more columns than the list. Put quotes around a value that holds "
            f"{layout.rule.delimiter!r}, or pass header=False with skip_lines= and label_column="
        )
    return f"a label is empty in {cells[:8]}. Fill it in, or choose others with label_column="
