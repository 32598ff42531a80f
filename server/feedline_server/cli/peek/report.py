"""The report of `feedline peek` and its text form. The struct fields are the `--json` keys."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from feedline import Batch
from feedline._preview.contact_sheet import MAX_SAMPLES, draw_sheet
from feedline._preview.legend import Legend
from feedline_protocol.errors import RecipeError
from feedline_server.cli.common.terminal import pluralize, print_line, print_table

_MAX_COLUMNS_SHOWN = 4
_MAX_CELL_CHARACTERS = 60
_MAX_VALUES_IN_JSON = 1024


class FieldSummary(msgspec.Struct):
    name: str
    dtype: str
    shape: list[int | None]
    """Includes the batch axis. None marks a dimension that differs between rows."""
    min: float | None = None
    max: float | None = None
    not_finite: int = 0


class Row(msgspec.Struct):
    id: int
    name: str
    real: bool
    """False for a row that `batch.mask` excludes."""
    values: dict[str, Any]
    shown: dict[str, str]
    """The values as text. The text report cuts long ones short."""


class Report(msgspec.Struct):
    epoch: int
    step: int
    steps: int
    samples: int
    batch_size: int
    num_classes: int | None
    classes: Sequence[str] | None
    layout: str
    fields: list[FieldSummary] = []
    rows: list[Row] = []
    warnings: list[str] = []
    sheet: str | None = None

    def add_contents(self, batch: Batch, legend: Legend, rows: int) -> None:
        self.fields = [_summarize_field(name, column) for name, column in batch.items()]
        self.rows = [_describe_row(batch, legend, row) for row in range(min(rows, self.batch_size))]


def save_sheet(batch: Batch, legend: Legend, path: Path) -> None:
    sheet = draw_sheet(batch, legend)
    try:
        sheet.save(path)
    except (OSError, ValueError, KeyError) as error:
        raise RecipeError(
            f"The sheet {str(path)!r} cannot be written ({error}). "
            "Give a .png or .jpg file in a folder that exists."
        ) from None


def print_report(report: Report) -> None:
    classes = f" in {pluralize(report.num_classes, 'class')}" if report.num_classes else ""
    print_line(
        f"Epoch {report.epoch}, step {report.step} of 0 to {report.steps - 1}: "
        f"{report.batch_size} of {pluralize(report.samples, 'sample')}{classes}"
    )
    if report.layout:
        print_line(report.layout)
    print_line()
    print_table(["field", "type", "shape", "range"], map(_field_cells, report.fields))
    if report.rows:
        print_line()
        shown = dict.fromkeys(name for row in report.rows for name in row.shown)
        columns = sorted(shown, key=lambda name: "label" not in name)[:_MAX_COLUMNS_SHOWN]
        cells = (
            [row.id, row.name + ("" if row.real else " (masked)")]
            + [_shorten(row.shown.get(name, "")) for name in columns]
            for row in report.rows
        )
        print_table(["id", "name", *columns], cells)
    if report.warnings or report.sheet:
        print_line()
    for warning in report.warnings:
        print_line(f"Warning: {warning}")
    if report.sheet:
        drawn = pluralize(min(report.batch_size, MAX_SAMPLES), "sample")
        print_line(f"Drew {drawn} in {report.sheet}")


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_CELL_CHARACTERS else text[: _MAX_CELL_CHARACTERS - 3] + "..."


def _summarize_field(name: str, column: Any) -> FieldSummary:
    arrays = [column] if isinstance(column, np.ndarray) else column
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays):
        items = [item for row in column for item in (row if isinstance(row, list) else [row])]
        kinds = {type(item).__name__ for item in items} or {"bytes"}
        kind = kinds.pop() if kinds in ({"str"}, {"bytes"}) else "object"
        in_lists = any(isinstance(row, list) for row in column)
        return FieldSummary(name, kind, [len(column), None] if in_lists else [len(column)])
    ndim = max(array.ndim for array in arrays)
    axes = zip(*(array.shape + (1,) * (ndim - array.ndim) for array in arrays), strict=True)
    shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
    summary = FieldSummary(name, max(arrays, key=np.size).dtype.name, shape)
    if isinstance(column, list):
        shape.insert(0, len(column))
    extremes = []
    for array in arrays:
        finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
        summary.not_finite += array.size - finite.size
        extremes += [finite.min().item(), finite.max().item()] if finite.size else []
    summary.min, summary.max = min(extremes, default=None), max(extremes, default=None)
    return summary


def _describe_row(batch: Batch, legend: Legend, row: int) -> Row:
    sample = {name: column[row] for name, column in batch.items()}
    non_images = {name: value for name, value in sample.items() if not legend.pictures(name, value)}
    return Row(
        int(batch.ids[row]),
        batch.names[row],
        bool(batch.mask[row]),
        {name: _for_json(value) for name, value in non_images.items() if _is_small(value)},
        {name: legend.describe(name, value) for name, value in non_images.items()},
    )


def _is_small(value: Any) -> bool:
    size = len(value) if isinstance(value, str | bytes | list) else np.size(value)
    return size <= _MAX_VALUES_IN_JSON


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _field_cells(field: FieldSummary) -> list[str]:
    shape = " x ".join("?" if length is None else str(length) for length in field.shape)
    bounds = (f"{x:.4g}" if isinstance(x, float) else str(x) for x in (field.min, field.max))
    value_range = [] if field.min is None else [" to ".join(bounds)]
    if field.not_finite:
        value_range.append(f"{field.not_finite} not finite")
    return [field.name, field.dtype, shape, ", ".join(value_range)]
