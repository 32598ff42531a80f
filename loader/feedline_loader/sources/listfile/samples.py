"""Extracts the paths and labels from all lines of a list, once its layout is known."""

import csv
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from feedline_loader.sources.files.names import IMAGE_SUFFIXES, is_image_name
from feedline_loader.sources.listfile.layout import Layout
from feedline_loader.sources.listfile.lines import Line, split_lines
from feedline_protocol.errors import SourceError

CHUNK_SAMPLES = 1 << 14
# Lines are parsed in groups of this many, called runs. Runs are short, because one irregular line
# means that its whole run is parsed line by line, which is slower.
_RUN_LINES = 64


@dataclass
class Samples:
    """A chunk of consecutive samples."""

    paths: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    """The labels of all the samples, concatenated. A missing label is empty."""
    label_counts: list[int] = field(default_factory=list)
    cells: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The masks' paths and the other columns, by position."""
    has_lists: bool = False
    """Whether any label was a list in JSON."""

    def add(self, line: int, path: str, labels: list[str], layout: Layout) -> None:
        spec = layout.spec
        if spec.label_from == "folder":
            labels = path.replace("\\", "/").removeprefix("./").split("/")[-2:-1] or [""]
        elif spec.label_from == "first_word":
            labels = [(label.split() or [""])[0] for label in labels[:1]]
        elif separator := spec.label_separator:
            parts = (part for cell in labels for part in _split_labels(cell, separator))
            labels = [part for part in parts if part] or [""] * (spec.missing_label is not None)
        if spec.missing_label is None and "" in labels:
            if any(labels):
                raise SourceError(
                    f"{layout.title}, line {line}: one of the labels {labels[:8]} is empty. Fill "
                    "it in, pass missing_label= with its value, or change label_column="
                )
            labels = []
        self.paths.append(path)
        self.lines.append(line)
        self.labels += labels
        self.label_counts.append(len(labels))


def _split_labels(cell: str, separator: str) -> list[str]:
    if cell.startswith("[") and cell.endswith("]"):  # As pandas writes a list.
        return [part.strip().strip("'\"") for part in cell[1:-1].split(separator)]
    return [part.strip() for part in cell.split(separator)]


def read_samples(lines: Iterator[Line], layout: Layout) -> Iterator[Samples]:
    spec, rule, title, samples = layout.spec, layout.rule, layout.title, Samples()
    kept = [i for i in (layout.mask, *layout.other_columns) if i is not None]
    is_plain = not (spec.label_separator or spec.label_from)
    while run := list(itertools.islice(lines, _RUN_LINES)):
        if not (is_plain and _add_regular_run(run, layout, kept, samples)):
            # A quoted cell may continue past the end of the run.
            for line in split_lines(itertools.chain(run, lines), rule.delimiter, title):
                cells = rule.cells(line)
                if cells and cells != layout.header and not rule.is_comment(line, cells):
                    path = rule.path(cells)
                    if error := _line_error(cells, path, layout):
                        raise SourceError(f"{title}, line {line[0]}: {error}")
                    samples.add(line[0], path, _labels_of(cells, line[2], layout), layout)
                    for i in kept:
                        samples.cells[i].append(cells[i] if i < len(cells) else "")
                if line[0] >= run[-1][0]:
                    break
        if len(samples.paths) >= CHUNK_SAMPLES:
            yield samples
            samples = Samples()
    yield samples


def _add_regular_run(run: list[Line], layout: Layout, kept: list[int], samples: Samples) -> bool:
    """Fast path: add a run column by column. Returns False if a line needs individual parsing."""
    numbers, texts = zip(*run, strict=True)
    rule, columns = layout.rule, layout.label_columns
    width = max(layout.width, max((*layout.path_columns, *columns, *kept)) + 1)
    if len(columns) > 1 and layout.spec.label_type == "name":
        return False  # The columns may be the words of one name.
    if (cells := _regular_cells(texts, rule.delimiter, width)) is None:
        return False
    cells = list(map(str.strip, cells))
    table = [cells[i::width] for i in range(width)]
    paths = list(map(rule.template.text.format, *table)) if rule.template else table[rule.column]
    labels = [""] * (len(run) * len(columns))
    for i, column in enumerate(columns):
        labels[i :: len(columns)] = table[column]
    if not (all(paths) and all(all(table[i]) for i in layout.path_columns)):
        return False
    if layout.spec.missing_label is None and not all(labels):
        return False
    if layout.has_suffixes:
        if not all(map(str.endswith, map(str.lower, paths), itertools.repeat(IMAGE_SUFFIXES))):
            return False
    elif rule.path(layout.header or []) in paths:
        return False
    samples.paths += paths
    samples.lines += numbers
    samples.labels += labels
    samples.label_counts += [len(columns)] * len(run)
    for i in kept:
        samples.cells[i] += table[i]
    return True


def _regular_cells(texts: tuple[str, ...], delimiter: str, width: int) -> list[str] | None:
    """All cells, concatenated. None unless every line has `width` cells and is not a comment."""
    joined = "\n".join(texts)
    if "#" in joined and any(text.lstrip().startswith("#") for text in texts):
        return None
    if '"' not in joined and delimiter != " ":
        counts = set(map(str.count, texts, itertools.repeat(delimiter)))
        return delimiter.join(texts).split(delimiter) if counts == {width - 1} else None
    if '"' not in joined:
        rows = list(map(str.split, texts))
    elif delimiter == " " and "\t" in joined:
        return None
    else:
        try:
            rows = list(csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return None
    if len(rows) != len(texts) or set(map(len, rows)) != {width}:
        return None
    return list(itertools.chain.from_iterable(rows))


def _labels_of(cells: list[str], pieces: list[str], layout: Layout) -> list[str]:
    if not isinstance(layout.labels, slice):
        return [cells[i] if i < len(cells) else "" for i in layout.labels]
    found = cells[layout.labels]
    if layout.spec.missing_label is not None and layout.labels.stop is None:
        # Restore the empty cells at the end of the line.
        found += itertools.takewhile(lambda cell: not cell, map(str.strip, reversed(pieces)))
        found = found or [""]
    is_one_name = layout.rule.delimiter == " " and layout.spec.label_type == "name"
    return [" ".join(found)] if is_one_name and found else found


def _line_error(cells: list[str], path: str, layout: Layout) -> str | None:
    if not path or "\n" in path or layout.is_stray_text(path):
        return f"there is no image path in {cells[:8]}. Correct or remove the line"
    for line in "\0".join(cells).split("\n")[1:]:
        row = line.replace("\0", layout.rule.delimiter).split(layout.rule.delimiter)
        if len(row) == layout.width > 1 and is_image_name(layout.rule.cell(row)):
            return "a quote is not closed, so its cell holds the next samples. Close or remove it"
    # Extra cells suggest an unquoted delimiter, which would shift values into the wrong columns.
    if isinstance(layout.labels, slice):
        is_too_wide = layout.labels.stop == layout.rule.column >= 0 and len(cells) > layout.width
    else:
        is_too_wide = bool(layout.header and len(cells) > max(len(layout.header), layout.width))
    if is_too_wide:
        return (
            f"{cells[:8]} has more columns than the list. Put quotes around a value that contains "
            f"{layout.rule.delimiter!r}, or pass header=False with skip_lines= and label_column="
        )
    return None
