"""Infers from a list's first lines where its samples start and what each column is."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from feedline_loader.sources.files.columns import normalize, position_of
from feedline_loader.sources.files.names import is_image_name
from feedline_loader.sources.listfile import headings
from feedline_loader.sources.listfile.lines import Line, is_number
from feedline_loader.sources.listfile.paths import PathRule, split_head
from feedline_loader.sources.listfile.template import Template
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import ListFile

_PATH_LIKE = re.compile(r"[^ ]*[/\\][^ ]+|.*\.[A-Za-z]\w{1,4}")

Row = tuple[int, list[str]]
"""A line's number and cells."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read a list file: the user's options, and what was inferred from its first lines."""

    spec: ListFile
    title: str
    rule: PathRule
    first_line: int
    header: list[str] | None
    width: int
    """The most common number of cells in a line."""
    labels: tuple[int, ...] | slice
    """The label columns. With a slice, lines may differ in their number of labels."""
    has_suffixes: bool
    """Whether the paths usually end in an image extension."""
    mask: int | None
    """The column of the masks' paths."""
    is_json: bool

    @cached_property
    def path_columns(self) -> set[int]:
        return self.rule.columns(self.width)

    @cached_property
    def label_columns(self) -> Sequence[int]:
        """The label columns of a usual line."""
        return range(self.width)[self.labels] if isinstance(self.labels, slice) else self.labels

    @cached_property
    def other_columns(self) -> dict[int, str]:
        """The names of the columns that are stored as they are. A position stands in for a name."""
        header = self.header or []
        names = {i: str(i) for i in range(max(self.width, len(header)))}
        names |= {i: name for i, name in enumerate(header) if name and header.index(name) == i}
        used = {self.mask, *self.label_columns}
        # In these cases the label may differ from the cell.
        if self.spec.label_from or self.spec.label_separator or self.has_unlikely_labels:
            used -= {i for i in self.label_columns if names[i] not in (str(i), "label")}
        if not self.rule.template:
            used.add(self.rule.column % self.width)
        return {i: name for i, name in names.items() if i not in used}

    @property
    def label_headings(self) -> list[str]:
        return [name for i in self.label_columns for name in (self.header or [])[i : i + 1]]

    @property
    def has_unlikely_labels(self) -> bool:
        """Whether the labels are a column such as `caption`, only because there is no other."""
        spec, names = self.spec, self.label_headings
        options = spec.label_type, spec.label_separator, spec.label_from, spec.classes
        is_guess = spec.label_column is None and spec.missing_label is None and not any(options)
        return is_guess and bool(names) and all(map(headings.is_unlikely_label, names))

    def name_of(self, column: int) -> str:
        """A column's heading or position, for messages."""
        return repr(dict(enumerate(self.header or ())).get(column) or column)

    def is_stray_text(self, path: str) -> bool:
        """Whether the path cell is not a path but, say, a total or a note after the samples."""
        if not self.has_suffixes or is_image_name(path) or _PATH_LIKE.fullmatch(path):
            return False
        return not self.rule.exists(path)


def no_images_error(title: str) -> SourceError:
    return SourceError(f"{title} names no images. A list has a path on each line")


def split_rows(head: Sequence[Line], rule: PathRule) -> list[Row]:
    lines = ((line, rule.cells(line)) for line in split_head(head, rule.delimiter))
    return [(line[0], cells) for line, cells in lines if not rule.is_comment(line, cells)]


def find_layout(
    head: Sequence[Line], spec: ListFile, rule: PathRule, title: str, is_json: bool = False
) -> Layout:
    rows = split_rows(head, rule)
    start = 1 if is_json else _first_sample_row(rows, rule, spec, title)
    samples = [cells for _, cells in rows[start:]]
    if not samples:
        raise no_images_error(title)
    width = len(rows[0][1]) if is_json else Counter(map(len, samples)).most_common(1)[0][0]
    header = _find_header(rows[:start], width, rule, spec) if start else None
    where = f"{title}, line {rows[start - bool(header)][0]}"

    def position(column: int | str, option: str) -> int:
        count = len(header) if header else width
        if isinstance(column, int) and -count <= column < count:
            return column % count
        if isinstance(column, str) and (i := position_of(column, header or ())) is not None:
            return i
        has = f"the columns are {header}" if header else f"there are {width} columns and no header"
        raise SourceError(f"{where}: {option} is {column!r}, but {has}. Positions count from 0")

    if isinstance(spec.path_column, str):
        position(spec.path_column, "path_column")  # Validates it.
    names = list(map(normalize, header or ()))
    path = rule.column % width
    images = [i for i in range(width) if all(is_image_name(r[i]) for r in samples if i < len(r))]
    if spec.mask_column is not None:
        mask: int | None = position(spec.mask_column, "mask_column")
    else:
        mask = _guess_mask_column(names, samples, images) if spec.label_type != "name" else None
    if mask == path:
        others = [i for i in images if i != mask]
        if spec.path_column is None and others and not rule.template:
            rule = dataclasses.replace(rule, column=others[0])
            return find_layout(head, replace(spec, path_column=others[0]), rule, title, is_json)
        if spec.mask_column is not None:
            raise SourceError(f"{where}: mask_column is {spec.mask_column!r}, the images' column")
        mask = None
    labels: tuple[int, ...] | slice
    if spec.label_column is not None:
        given = spec.label_column if isinstance(spec.label_column, tuple) else (spec.label_column,)
        labels = tuple(position(column, "label_column") for column in given)
    elif spec.label_from == "folder":
        labels = ()
    elif mask is not None:
        labels = tuple(i for i, n in enumerate(names) if i != mask and n in ("label", "class"))[:1]
    elif header and (rule.cell(header) or rule.delimiter != " " or "label" in names):
        labels = headings.label_columns(header, samples, rule.columns(len(header)), spec, where)
        is_plural = names[-1] in headings.PLURALS
        if labels == (len(header) - 1,) == (path + 1,) and (is_plural or rule.delimiter == " "):
            labels = slice(path + 1, None)
    elif len(rule.columns(width)) > 1:
        raise SourceError(f"{where}: pass label_column= with a position from 0, or () for none")
    else:
        labels = _labels_by_position(samples, rule, width, where)
    # Start right after the header, not at the first sample, so that `read_samples` reports any
    # badly quoted line in between, which `split_head` skipped.
    first_line = rows[start - 1][0] + 1 if start and not is_json else spec.skip_lines + 1
    suffixes = sum(is_image_name(rule.path(cells)) for cells in samples)
    has_suffixes = suffixes >= len(samples) / 2 and not rule.template
    return Layout(spec, title, rule, first_line, header, width, labels, has_suffixes, mask, is_json)


def _find_header(rows: list[Row], width: int, rule: PathRule, spec: ListFile) -> list[str] | None:
    """The last of the rows above the samples, unless it is a title (free text)."""
    above = rows[-1][1]
    # A row of units may follow the header.
    headers = [c for _, c in rows[-2:] if len(c) == width and rule.cell(c) and _is_header(c, rule)]
    above = headers[-1] if headers and width > 1 and len(above) <= width else above
    given = spec.label_column if isinstance(spec.label_column, tuple) else (spec.label_column,)
    wanted = [name for name in (spec.path_column, *given) if isinstance(name, str)]
    is_certain = spec.header or any(position_of(name, above) is not None for name in wanted)
    # CelebA, after a line with the number of samples, and R give the first column no heading.
    if len(above) == width - 1 and not _is_header(above, rule) and spec.path_column not in above:
        follows_count = len(rows) > 1 and "".join(rows[-2][1]).isdecimal()
        are_names = all(re.fullmatch(r"\w*[^\W\d]\w*", cell) for cell in above)
        is_aligned = _is_header(["", *above], rule)
        if is_aligned and (is_certain or follows_count or (width > 3 and are_names)):
            return ["", *above]
    # A header has about as many cells as a sample, and they are not empty.
    fits = len(above) == width or (len(above) > width and rule.delimiter != " ")
    return above if is_certain or (fits and sum(map(bool, above)) >= min(width, 2)) else None


def _guess_mask_column(names: list[str], samples: list[list[str]], images: list[int]) -> int | None:
    """The image column with a mask heading, or else a second image column that has only PNGs."""
    named = [i for i, name in enumerate(names) if i in images and headings.MASK.fullmatch(name)]
    if len(images) > 1 and len(named) == 1:
        return named[0]
    are_pngs = all(cell.lower().endswith(".png") for row in samples for cell in row[1:])
    return 1 if images == [0, 1] and are_pngs else None


def _first_sample_row(rows: list[Row], rule: PathRule, spec: ListFile, title: str) -> int:
    """The number of leading rows that are titles or a header."""
    if spec.header is False:
        return 0
    start = next((i for i, (_, cells) in enumerate(rows) if rule.names_a_file(cells)), None)
    if spec.path_template and rule.template:
        # Any row fills a template, so only its names or a usual heading tell the header.
        has_names = Template.parse(spec.path_template, ()) is None
        for i, (_, cells) in enumerate(rows[:start]):
            if Template.parse(spec.path_template, cells) if has_names else _is_header(cells, rule):
                return i + 1
    if start is None:
        return int(bool(rows) and (spec.header or _is_header(rows[0][1], rule)))
    sample = rows[start][1]
    # A row above the first recognized sample may name a missing file with no image extension.
    # Such a row must stay a sample, so that it is reported rather than skipped as a title.
    while start > bool(spec.header) and not _is_header(above := rows[start - 1][1], rule):
        if list(map(is_number, above)) != list(map(is_number, sample)):
            break
        if _PATH_LIKE.fullmatch(rule.cell(above)):
            start -= 1
        elif is_image_name(rule.cell(sample)) or spec.header:
            break
        else:
            raise SourceError(
                f"{title}, line {rows[start - 1][0]}: {rule.path(above)!r} may be a heading or a "
                "missing file. Pass header=True or header=False"
            )
    return max(start, bool(spec.header))


def _is_header(cells: list[str], rule: PathRule) -> bool:
    return headings.is_path(rule.cell(cells))


def _labels_by_position(samples: list[list[str]], rule: PathRule, width: int, where: str) -> slice:
    path = rule.column % width
    # Skip empty leading columns, which a list exported from a spreadsheet may have.
    first = min(next(i for i, cell in enumerate(cells) if cell) for cells in samples)
    if rule.column >= 0 and path <= first:
        return slice(path + 1, None)
    end = -1 if rule.column < 0 else path
    if path == width - 1 == first + 1 and all(len(cells) <= width for cells in samples):
        return slice(first, end)
    row_numbers = {cells[first] for cells in samples}
    if len(row_numbers) > len(samples) / 2 and all(map(str.isdecimal, row_numbers)):
        if path == width - 1:
            return slice(first + 1, end)  # MXNet: index, labels, path
        if path == first + 1:
            return slice(path + 1, None)
    raise SourceError(
        f"{where}: it is not clear which of {samples[0][:8]} is the label. Pass label_column= "
        "with its position from 0, a tuple for several, or () for none"
    )
