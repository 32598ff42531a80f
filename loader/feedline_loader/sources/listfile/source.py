"""Opens a list file, and builds its index."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.files.columns import store_columns
from feedline_loader.sources.files.index import FileIndex, NameBuffer, build_index, cached_index
from feedline_loader.sources.files.names import is_image_name
from feedline_loader.sources.files.reader import is_file, path_encoding
from feedline_loader.sources.files.source import PROBED_PATHS, FileSource
from feedline_loader.sources.listfile import headings, json_lines
from feedline_loader.sources.listfile.cells import Cells
from feedline_loader.sources.listfile.labels import LabelParser
from feedline_loader.sources.listfile.layout import Layout, find_layout, no_images_error, split_rows
from feedline_loader.sources.listfile.lines import Line, read_head, read_lines
from feedline_loader.sources.listfile.paths import (
    PathRule,
    find_path_rule,
    normalize_paths,
    split_head,
)
from feedline_loader.sources.listfile.samples import read_samples
from feedline_loader.sources.listfile.template import suggest_template
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.versions import FileVersion, version_before_reading
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import ListFile

_MIN_CACHED_BYTES = 256 << 10
_MAX_COLUMNS_NAMED = 8


def open_list(spec: ListFile, context: SourceContext) -> FileSource:
    path = context.locate(spec.path)
    size = context.roots.stat(context.roots.resolve(path)).st_size
    folder = context.roots.resolve(path.parent if spec.root is None else context.locate(spec.root))
    title = f"The list {str(path)!r}"

    def read_source() -> FileSource:
        return FileSource(title, folder, _read_list(spec, path, folder, title, context), context)

    if size < _MIN_CACHED_BYTES:
        return read_source()
    key = f"list {path} {folder} {msgspec.structs.replace(spec, split=None)!r}"
    # `read_source` raises if none of the first paths exists, which keeps an index with a wrongly
    # guessed layout out of the cache.
    index = cached_index(context, key, lambda: read_source().index)
    return FileSource(title, folder, index, context)


def _read_list(
    spec: ListFile, path: Path, folder: Path, title: str, context: SourceContext
) -> FileIndex:
    versions = {os.fsencode(path): version_before_reading(context.roots, path)}
    with open(context.roots.open(path), "rb") as file:
        head = read_head(read_lines(file, spec.encoding, title, spec.skip_lines), PROBED_PATHS)
        layout, prefix = _probe(head, spec, folder, title, context)
        if layout.has_unlikely_labels:
            # Programs and saved states may rely on such labels in a CSV file, so they are kept
            # wherever they are valid.
            if not layout.is_json:
                with contextlib.suppress(SourceError):
                    return _build_index(file, layout, prefix, folder, versions, context)
            layout = dataclasses.replace(layout, labels=())
        return _build_index(file, layout, prefix, folder, versions, context)


def _build_index(
    file: BinaryIO,
    layout: Layout,
    prefix: str,
    folder: Path,
    versions: dict[bytes, FileVersion],
    context: SourceContext,
) -> FileIndex:
    title, size = layout.title, os.fstat(file.fileno()).st_size
    lines = read_lines(file, layout.spec.encoding, title, layout.first_line - 1)
    names, masks = (NameBuffer(encoding=path_encoding(context.roots, folder)) for _ in range(2))
    label_parser = LabelParser(layout)
    cells: dict[str, Cells] = defaultdict(Cells)
    values: dict[str, list[Any]] = {}
    for samples in (
        json_lines.read_records(lines, layout, values)
        if layout.is_json
        else read_samples(lines, layout)
    ):
        names.extend(normalize_paths(samples.paths, prefix))
        label_parser.extend(samples)
        for position, texts in samples.cells.items():
            if position != layout.mask:
                cells[layout.other_columns[position]].extend(texts)
            elif all(texts):
                masks.extend(normalize_paths(texts, prefix))
            else:
                where = f"{title}, line {samples.lines[texts.index('')]}"
                raise SourceError(f"{where}: there is no mask path. Add it, or remove the line")
        context.progress("Reading the list", file.tell(), size)
    if not names.count:
        raise no_images_error(title)
    labels, classes = label_parser.parse()
    columns = dict(store_columns(values))
    # A column that has neither a heading nor a value is a stray delimiter.
    columns |= {
        name: texts.typed(layout.rule.delimiter)
        for name, texts in cells.items()
        if any(texts) or not name.isdecimal()
    }
    if labels and not labels.are_names and labels.values.shape == (names.count,):
        # As a label, the code 007 is 7. Under its own heading it keeps its type.
        for name in itertools.filterfalse(headings.is_label, layout.label_headings):
            if (typed := label_parser.cells.typed(layout.rule.delimiter)).dtype != "int64":
                columns.setdefault(name, typed)
    warnings, label_warning = label_parser.warnings, ""
    if labels and layout.has_unlikely_labels:
        column = layout.name_of(layout.label_columns[0])
        warnings = []
        label_warning = (
            f"{title}: the labels are read from the column {column}, which may not hold any. If it "
            f"does, pass label_column={column}. If not, pass label_column=() or label_from='folder'"
        )
    del label_parser, cells, values  # Memory use peaks while the index is built.
    return build_index(
        names,
        masks if masks.count else None,
        labels,
        classes,
        warnings,
        versions,
        columns=columns,
        layout=_describe(layout, has_labels=labels is not None),
        aliases=_aliases(layout, has_labels=labels is not None),
        label_warning=label_warning,
    )


def _aliases(layout: Layout, *, has_labels: bool) -> dict[str, int | None]:
    positions: dict[int, int | None] = {}
    if has_labels and not layout.has_unlikely_labels:
        columns = layout.label_columns
        positions = {column: i if len(columns) > 1 else -1 for i, column in enumerate(columns)}
    if not layout.rule.template:
        positions[layout.rule.column % layout.width] = None
    header = dict(enumerate(layout.header or ()))
    return {header[i]: position for i, position in positions.items() if header.get(i)}


def _probe(
    head: list[Line], spec: ListFile, folder: Path, title: str, context: SourceContext
) -> tuple[Layout, str]:
    """The layout, and the prefix that makes the paths relative to `folder`."""

    @functools.lru_cache(maxsize=4096)
    def exists(name: str) -> bool:
        path = name.replace("\\", "/").replace("\0", "?").encode(errors="replace")
        return is_file(context.roots, path if is_url(path) else os.path.join(bytes(folder), path))

    if not head:
        raise no_images_error(title)
    if is_json := json_lines.is_json(head):
        head = json_lines.as_csv(head, title)
        spec = msgspec.structs.replace(spec, delimiter=",", header=True)
    if is_url(folder) or any("://" in text for _, text in head):
        # Each lookup in an object store is slow, so collect the names and look them up at once.
        wanted: set[str] = set()

        def record_name(name: str) -> bool:
            wanted.add(name)
            return is_image_name(name)

        find_path_rule(head, spec, record_name)
        map_concurrently(exists, list(wanted))
    if (rule := find_path_rule(head, spec, exists)) is None:
        raise SourceError(
            f"{title}: no header has the names in path_template={spec.path_template!r}. The first "
            f"line is {head[0][1][:200]!r}. Use its names, or positions such as {{0}}"
        )
    rows, prefix = [cells for _, cells in split_rows(head, rule)], ""
    paths = [path for path in map(rule.path, rows) if path]
    if rows and not any(map(exists, paths)):
        if spec.root is not None and any(exists(f"./{path}") for path in paths):
            prefix = "./"  # As in Places365, whose paths start with a slash.
        elif hint := _path_hint(head, rule, folder, spec, context):
            raise SourceError(f"{title}: none of the first paths is a file. To find them, {hint}")
    return find_layout(head, spec, rule, title, is_json), prefix


def _path_hint(
    head: list[Line], rule: PathRule, folder: Path, spec: ListFile, context: SourceContext
) -> str | None:
    # Lists often have a folder of their own, such as ImageSets/Main.
    starts = [folder] if spec.root is not None else [folder, *folder.parents[:2]]
    rows = [list(map(str.strip, line[2])) for line in split_head(head, rule.delimiter)]
    template = suggest_template(rows, starts, context.roots, rule.exists)
    root, brace, rest = (template or "").partition("{")
    if re.fullmatch(r"\w+}", rest) and not rule.template:
        return f"pass root={os.path.normpath(folder / root)!r}"
    return f"pass path_template={template!r}" if brace else None


def _describe(layout: Layout, *, has_labels: bool) -> str:
    spec, rule = layout.spec, layout.rule
    header = f"a header on line {layout.first_line - 1}" if layout.header else "no header"
    form = f"A list with the delimiter {rule.delimiter!r} and {header}"
    form = "JSON Lines" if layout.is_json else form
    paths = f"column {layout.name_of(rule.column)}"
    parts = [form, f"Paths: {repr(spec.path_template) if rule.template else paths}"]
    if layout.mask is not None:
        parts.append(f"Masks: column {layout.name_of(layout.mask)}")
    names = list(map(layout.name_of, layout.label_columns))
    if len(names) > _MAX_COLUMNS_NAMED:
        names[2:-1] = ["..."]
    columns = f"column{'s' * (len(names) > 1)} {', '.join(names)}"
    labels = {"folder": "the folders' names", "first_word": f"the first word of {columns}"}
    parts.append(f"Labels: {labels.get(spec.label_from or '', columns) if has_labels else 'none'}")
    return ". ".join(parts) + "."
