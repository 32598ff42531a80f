"""Finds a list's delimiter and path column, even if paths contain the delimiter."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from feedline_loader.sources.files.columns import position_of
from feedline_loader.sources.files.names import is_image_name
from feedline_loader.sources.listfile.lines import Line, SplitLine, split_lines
from feedline_loader.sources.listfile.template import Template
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import ListFile

_DELIMITERS = ("\t", ",", ";", "|", " ")
_MAX_COLUMNS_TRIED = 16
_REDUNDANT_SEGMENTS = re.compile(r"(?<=[\0/])\./+|(?<=[^:]/)/+")


def normalize_paths(paths: Sequence[str], prefix: str) -> list[str]:
    """Adds the prefix, converts backslashes to slashes, and removes `./` and repeated slashes."""
    text = f"\0{prefix}".join(["", *paths]).replace("\\", "/")
    if "\0./" in text or "/./" in text or "//" in text:
        text = _REDUNDANT_SEGMENTS.sub("", text)
    return text.split("\0")[1:]


@dataclass(frozen=True)
class PathRule:
    """How to split a line into cells and find its path."""

    delimiter: str
    column: int
    """The cell where the path starts, or -1 if the path is the last cell."""
    exists: Callable[[str], bool]
    template: Template | None = None

    def cells(self, line: SplitLine) -> list[str]:
        """The stripped cells, minus trailing empty ones. Rejoins a path split at a delimiter."""
        _, text, pieces = line
        cells = [piece.strip() for piece in pieces]
        while cells and not cells[-1]:
            cells.pop()
        start = self.column
        if self.template or not 0 <= start < len(cells) - 1 or is_image_name(cells[start]):
            return cells

        def join_path(end: int) -> str:
            if self.delimiter == " " and '"' not in text:
                return text.split(None, start)[-1].rsplit(None, len(cells) - end)[0]
            return self.delimiter.join(pieces[start:end]).strip()

        ends = range(start + 1, len(cells) + 1)
        end = next((end for end in ends if is_image_name(cells[end - 1])), None)
        if end is None:
            existing = (end for end in ends[:_MAX_COLUMNS_TRIED] if self.exists(join_path(end)))
            end = next(existing, ends[0])
        return [*cells[:start], join_path(end).strip(), *cells[end:]]

    def columns(self, width: int) -> set[int]:
        """The columns that make up the path."""
        return set(self.template.columns) if self.template else {self.column % width}

    def path(self, cells: list[str]) -> str:
        return self.template.fill(cells) if self.template else self.cell(cells)

    def cell(self, cells: list[str]) -> str:
        return cells[self.column] if len(cells) > max(self.column, 0) else ""

    def is_comment(self, line: SplitLine, cells: list[str]) -> bool:
        """A file name may also start with #, so a line that names a real file is not a comment."""
        text = line[1].lstrip()
        if not text.startswith("#") or self.exists(self.path(cells)):
            return False
        if cells[:1] == ["#"] and len(cells) > 1 and self.delimiter != " ":
            return False  # The heading of a column of row numbers.
        return text[1:2].isspace() or not is_image_name(self.cell(cells))

    def names_a_file(self, cells: list[str]) -> bool:
        path = self.path(cells)
        return (is_image_name(path) and not self.template) or (bool(path) and self.exists(path))


def split_head(head: Sequence[Line], delimiter: str) -> list[SplitLine]:
    """Splits the first lines, skipping blank ones and any with bad quoting, such as a title."""
    lines: list[SplitLine] = []
    while head:
        last_good = 0
        try:
            for line in split_lines(head, delimiter, ""):
                last_good = line[0] + sum(cell.count("\n") for cell in line[2])
                lines.append(line)
            break
        except SourceError:
            if any(is_image_name(cell) or "\n" in cell for line in lines for cell in line[2]):
                break  # The samples have begun, and `head` may end inside a quoted cell.
            head = [line for line in head if line[0] > last_good][1:]
    return [line for line in lines if any(cell.strip() for cell in line[2])]


def find_path_rule(
    head: Sequence[Line], spec: ListFile, exists: Callable[[str], bool]
) -> PathRule | None:
    """The rule that finds the most existing files. None if no row has the template's names."""

    def score(candidate: tuple[PathRule, list[SplitLine]]) -> tuple[int, ...]:
        rule, lines = candidate
        rows = [rule.cells(line) for line in lines]
        paths = [path for cells in rows if (path := rule.path(cells))]
        return (
            sum(map(exists, paths)),
            0 if rule.template else sum(map(is_image_name, paths)),
            sum(len(cells) > 1 and rule.names_a_file(cells) for cells in rows),
            sum(len(cells) > 1 for cells in rows) > len(rows) / 2,
        )

    best = max(_candidate_rules(head, spec, exists), key=score, default=None)
    return best[0] if best else None


def _candidate_rules(
    head: Sequence[Line], spec: ListFile, exists: Callable[[str], bool]
) -> Iterator[tuple[PathRule, list[SplitLine]]]:
    """Yields the likelier rules first, because a tied score goes to the earlier rule."""
    for delimiter in (spec.delimiter,) if spec.delimiter else _DELIMITERS:
        lines = split_head(head, delimiter)
        rows = [[cell.strip() for cell in cells] for _, _, cells in lines]
        name = spec.path_column
        if spec.path_template:
            parsed = (Template.parse(spec.path_template, row) for row in rows)
            if template := next(filter(None, parsed), None):
                yield PathRule(delimiter, template.columns[-1], exists, template), lines
            continue
        if isinstance(name, int):
            columns = [name]
        elif name and (named := [i for r in rows if (i := position_of(name, r)) is not None]):
            columns = named[:1]
        else:
            width = max(map(len, rows), default=0)
            images = {i for row in rows for i, cell in enumerate(row) if is_image_name(cell)}
            columns = sorted({0, *range(min(width, _MAX_COLUMNS_TRIED)), *images})
            # Column -1 means the last cell. With tabs, try it early: otherwise a rule that joins
            # several cells into one path wins the tie, and a path rarely contains a tab.
            columns.insert(2 if delimiter == "\t" else len(columns), -1)
        for column in columns:
            yield PathRule(delimiter, column, exists), lines
