"""A table with one box in each row. The list reader parses it, and the rows are grouped here."""

import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.index import (
    FRACTIONS,
    UNKNOWN_SIZE,
    Annotations,
    Versions,
    to_corners,
)
from feedline_loader.sources.detection.source import DetectionSource
from feedline_loader.sources.files.columns import StoredColumn, position_of
from feedline_loader.sources.files.labels import class_name_warnings, encode_class_names, factorize
from feedline_loader.sources.listfile.headings import is_label
from feedline_loader.sources.listfile.source import open_list
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import BoxTable, ListFile

_STARTS = ("xmin ymin", "x1 y1", "left top", "bboxx bboxy", "x y")
_CENTRES = ("xcenter ycenter", "centerx centery", "cx cy")
# Next to a box's own sides, a plain width and height are the image's.
_SIDES = [f"{of}{w} {of}{h}" for of in ("bbox", "box", "") for w, h in ("wh", ("width", "height"))]
_FLAGS = ("iscrowd", "difficult")
# The first match wins. Next to two corners, a width and a height are the image's.
_HEADINGS = {
    **dict.fromkeys(("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1"), "xyxy"),
    "left top right bottom": "xyxy",
    **{f"{xy} {sides}": "cxcywh" for xy in _CENTRES for sides in _SIDES},
    **{f"{xy} {sides}": "xywh" for xy in _STARTS for sides in _SIDES},
}


def open_box_table(spec: BoxTable, context: SourceContext) -> DetectionSource:
    path = context.locate(spec.path)
    title = f"The table {str(path)!r}"
    options = {
        name: getattr(spec, name) for name in ListFile.__struct_fields__ if hasattr(spec, name)
    }
    plain = msgspec.structs.replace(
        ListFile(**options), label_column=(), split=None, classes=None, keep_classes=None
    )

    def read(context: SourceContext, versions: Versions) -> Annotations:
        index = open_list(plain, context).index
        versions |= index.metadata.versions
        columns = {name.removeprefix("table."): column for name, column in index.columns.items()}
        paths, image_of_row = factorize(map(os.fsdecode, index.names(np.arange(index.count))))
        return _convert(spec, title, columns, paths, image_of_row)

    folder = path.parent if spec.root is None else context.locate(spec.root)
    return DetectionSource(spec, title, folder, context, read)


def _convert(
    spec: BoxTable, title: str, columns: dict[str, StoredColumn], paths: list[str], images: Ids
) -> Annotations:
    names, box_format = _box_columns(spec, title, list(columns))
    stored = _read_boxes([columns.pop(name) for name in names], len(images), f"{title}, {names}")
    is_empty = np.isnan(stored)
    if (is_partial := is_empty.any(axis=1) & ~is_empty.all(axis=1)).any():
        path = paths[images[is_partial.argmax()]]
        raise SourceError(f"{title}: a box of {path!r} lacks a number. Add it, or empty all four")
    rows = np.flatnonzero(~is_empty[:, 0])
    # The median, so that a few boxes that reach outside their images do not change the unit.
    largest = stored[rows].max(axis=1)
    are_fractions = largest.any() and np.median(largest[largest != 0]) <= 1.1
    if are_fractions and spec.box_format is None and [n.lower() for n in names[:2]] == ["x", "y"]:
        raise SourceError(
            f"{title}: x and y may be a box's centre or its corner. Pass box_format='cxcywh' "
            "or 'xywh'"
        )
    label_name = _label_column(spec, title, columns)
    labels, classes = _read_labels(columns.pop(label_name) if label_name else None, rows, title)
    first_rows = np.unique(images, return_index=True)[1]
    flags = {n: _read_flags(columns.pop(n), rows, f"{title}, {n}") for n in _FLAGS if n in columns}
    is_per_box = {name: _is_per_box(c, first_rows[images]) for name, c in columns.items()}
    return Annotations(
        layout=f"A box a row, as {box_format} in {'fractions' if are_fractions else 'pixels'} in "
        f"{', '.join(names)}. Classes: {label_name or 'one'}.",
        paths=paths,
        image_ids=paths,
        sizes=[FRACTIONS if are_fractions else UNKNOWN_SIZE] * len(paths),
        image_of_box=images[rows],
        boxes=to_corners(stored[rows], box_format),
        labels=labels,
        classes=classes,
        per_box=flags | {name: c.values[rows] for name, c in columns.items() if is_per_box[name]},
        per_image={
            name: list(c.take(first_rows)) for name, c in columns.items() if not is_per_box[name]
        },
        warnings=class_name_warnings(classes) if classes and not spec.classes else [],
    )


def _is_per_box(column: StoredColumn, first_row_of_image: Ids) -> bool:
    """Whether the column holds numbers that vary within an image, unlike a patient's id."""
    if column.offsets is not None or column.values.ndim > 1:
        return False
    is_constant = np.array_equal(column.values, column.values[first_row_of_image])
    return column.missing is not None or not is_constant


def _read_flags(column: StoredColumn, rows: Ids, where: str) -> NDArray[np.bool_]:
    if column.offsets is not None:
        raise SourceError(f"{where}: a flag must be 0, 1, true or false. Correct or rename it")
    return np.asarray(column.values[rows] != 0)


def _box_columns(spec: BoxTable, title: str, headings: list[str]) -> tuple[list[str], str]:
    plain = {re.sub(r"[\W_]", "", heading.lower()): heading for heading in headings}
    names = [_find(name, title, headings) for name in spec.box_columns or ()]
    for pattern, box_format in _HEADINGS.items():
        found = [plain.get(word, "") for word in pattern.split()]
        if all(found) and names in ([], found):
            return found, spec.box_format or box_format
    if not (names and spec.box_format):
        raise SourceError(
            f"{title}: the headings {headings} do not say how the boxes are stored. Pass "
            "box_columns (four columns, or one of lists), and box_format='xyxy', 'xywh' or 'cxcywh'"
        )
    return names, spec.box_format


def _label_column(spec: BoxTable, title: str, columns: dict[str, StoredColumn]) -> str | None:
    headings = [name for name in columns if name not in _FLAGS]
    if spec.label_column is not None:
        return None if spec.label_column == () else _find(spec.label_column, title, headings)
    named = [name for name in headings if is_label(name)]
    # Numbers under another heading are as likely to be row numbers or scores as classes.
    is_clear = named or all(columns[name].dtype == "str" for name in headings)
    if len(named := named or headings) > 1 or not is_clear:
        raise SourceError(
            f"{title}: any of the columns {named} may be the class. Pass label_column, or "
            "label_column=() if there is only one class"
        )
    return named[0] if named else None


def _find(name: object, title: str, headings: Sequence[str]) -> str:
    if (position := position_of(str(name), headings)) is None:
        raise SourceError(f"{title} has no column {name!r} to use. It has {headings}")
    return headings[position]


def _read_boxes(columns: list[StoredColumn], count: int, where: str) -> NDArray[np.float64]:
    """Four numbers for each row, with NaN for an empty cell."""
    width = 4 // len(columns)

    def numbers(cell: Any) -> Any:
        # Python writes a list, a tuple and a NumPy array each in its own way.
        items = re.findall(r"[^][()\s,]+", cell) if isinstance(cell, str) else cell
        if items is None or not np.size(items):
            return np.full(width, np.nan)
        try:
            return np.array(items, np.float64).reshape(width)
        except (ValueError, TypeError):
            wanted = "a number" if width == 1 else "four numbers"
            raise SourceError(f"{where}: {cell!r:.80} is not {wanted}. Correct it") from None

    parts = []
    for column in columns:
        if column.offsets is None and column.values.size == count * width:
            is_missing = False if column.missing is None else column.missing
            parts.append(np.where(is_missing, np.nan, column.values.T).T)
        else:
            parts.append(np.vstack([*map(numbers, column.take(np.arange(count)))]))
    return np.column_stack(parts).astype(np.float64)


def _read_labels(
    column: StoredColumn | None, rows: Ids, title: str
) -> tuple[Ids, Sequence[str] | None]:
    if column is None:
        return np.zeros(len(rows), np.int64), None
    values = column.take(rows)
    if any(value is None or (isinstance(value, str) and not value) for value in values):
        raise SourceError(f"{title}: a box has no class. Add it, or remove the row")
    if column.dtype == "str":
        return encode_class_names(*factorize(values), None, lambda _: title)
    if column.offsets is not None or (column.values[rows] % 1).any():
        raise SourceError(f"{title}: a class must be a name or a whole number. Check label_column")
    return column.values[rows].astype(np.int64), None
