"""Builds paths from a row's cells, and finds the template for a list whose paths are not files."""

import contextlib
import os
import string
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from feedline_loader.sources.files.columns import position_of
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.sources.listfile import headings
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import AccessError

_MAX_FOLDERS_SEARCHED = 100
_MAX_SUBFOLDERS_SEARCHED = 12


class Template(NamedTuple):
    """A `path_template` whose names are replaced by positions."""

    text: str
    columns: tuple[int, ...]

    @classmethod
    def parse(cls, template: str, header: Sequence[str]) -> "Template | None":
        """None if the header lacks one of the names."""
        text, columns = "", []
        for literal, name, width, _ in string.Formatter().parse(template):
            text += literal.replace("{", "{{").replace("}", "}}")
            if name is not None:
                column = int(name) if name.isdecimal() else position_of(name, header)
                if column is None:
                    return None
                text += f"{{{column}:0>{int((width or '0').rstrip('d'))}}}"
                columns.append(column)
        return cls(text, tuple(columns))

    def fill(self, cells: Sequence[str]) -> str:
        """The path, or "" if one of its cells is empty."""
        is_complete = all(i < len(cells) and cells[i] for i in self.columns)
        return self.text.format(*cells) if is_complete else ""


def suggest_template(
    rows: list[list[str]], starts: Sequence[Path], roots: Roots, exists: Callable[[str], bool]
) -> str | None:
    """A template, relative to `starts[0]`, that finds a different file for most of the rows."""
    header = rows[0] if any(map(headings.is_path, rows[0])) else []
    row = rows[min(len(rows) - 1, 2)]  # The first two rows may be a count and a header.
    cells = [cell.replace("\\", "/") for cell in row]
    for file in _find_images(cells, starts, roots):
        path = os.path.relpath(file, starts[0]).replace("{", "{{").replace("}", "}}")
        template = _with_placeholders(path, cells, header)
        if parsed := Template.parse(template, header):
            found = {path for path in map(parsed.fill, rows) if path and exists(path)}
            if len(found) >= (len(rows) - bool(header)) / 2:
                return template
    return None


def _with_placeholders(path: str, cells: list[str], header: list[str]) -> str:
    """Replaces the cells that end the path, and then each folder that equals a cell."""
    names = {}
    for i, cell in reversed(list(enumerate(cells))):
        is_named = i < len(header) and header[i].isidentifier()
        names[cell.strip("/")] = f"{{{header[i] if is_named else i}}}"
    for stem, suffix in (path, ""), os.path.splitext(path):
        for cell in sorted(filter(None, names), key=len, reverse=True):
            if f"/{stem}".endswith(f"/{cell}"):
                folders = [names.get(part, part) for part in stem[: -len(cell)].split("/")[:-1]]
                return "/".join([*folders, names[cell] + suffix])
    return path


def _find_images(cells: list[str], starts: Sequence[Path], roots: Roots) -> Iterator[Path]:
    """Images that are named after a cell, from a short breadth-first search of each start."""
    words = {word for cell in cells for word in cell.split("/")}
    for start in starts:
        pending = deque([start])
        for _ in range(_MAX_FOLDERS_SEARCHED):
            with contextlib.suppress(IndexError, OSError, AccessError):
                listing = roots.listdir(folder := pending.popleft())
                for name in filter(is_image_name, listing.files):
                    if name in words or os.path.splitext(name)[0] in words:
                        yield folder / name
                children = sorted(name for name in listing.folders if not is_junk(name))
                pending.extendleft(folder / name for name in words.intersection(children))
                others = [name for name in children if name not in words]
                pending.extend(folder / name for name in others[:_MAX_SUBFOLDERS_SEARCHED])
