"""The types and shapes of a recipe's fields, learned from a survey: a trial on a few samples."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline_loader.batch.nested_spec import describe_nested
from feedline_loader.limits import DataLimits
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import BatchContext, FieldPlan
from feedline_loader.planning.steps import Allocate, Array
from feedline_loader.row_errors import BadRows
from feedline_loader.sources.base import Source
from feedline_protocol.columns import Column, StackedRows, is_empty, is_numeric, stack_rows
from feedline_protocol.errors import LimitError, SourceError
from feedline_protocol.framing import sendable, text_of
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import DatasetInfo, FieldSpec
from feedline_protocol.nested import is_nested
from feedline_protocol.ops import AspectBuckets, Mask, SameGeometry
from feedline_protocol.recipe import Recipe

_SURVEY_SAMPLES = 16


def run_survey(
    try_build: Callable[[Ids, Draws, Allocate], BatchContext],
    recipe: Recipe,
    source: Source,
    limits: DataLimits,
) -> BatchContext:
    """Build a batch from samples spread evenly over the source, leaving out the bad samples."""
    ids = np.unique(np.linspace(0, source.count - 1, _SURVEY_SAMPLES).astype(np.int64))
    surveyed, first_failure = len(ids), None
    rows = recipe.batch_size or 1
    row_bytes = sum(op.bytes_made() for field in recipe.fields for op in field.ops)
    limits.check_batch(rows, rows * row_bytes)

    def allocate(shape: Sequence[int], dtype: DTypeLike) -> Array:
        # Check the size of a full batch, which may exceed the limit even if the survey does not.
        limits.check_batch(rows, rows * math.prod(shape[1:]) * np.dtype(dtype).itemsize)
        return np.empty(shape, dtype)

    while ids.size:
        try:
            return try_build(ids, Draws(0, np.zeros_like(ids), ids), allocate)
        except LimitError:
            # If a batch has fewer rows than the survey, it may still fit, so retry with fewer rows.
            if len(ids) <= rows:
                raise
            ids = ids[:: math.ceil(len(ids) / rows)]
        except BadRows as failure:
            row, reason = min(failure.reasons.items())
            name = text_of(source.names(ids[row : row + 1])[0])
            first_failure = first_failure or f"{name!r}: {reason}"
            ids = np.delete(ids, list(failure.reasons))
    raise SourceError(
        f"None of {surveyed} samples from all over the data works with this recipe. "
        f"The first failure is {first_failure}."
    )


class Schema:
    """Stacks the columns of every batch in the same way, and describes the fields to clients."""

    def __init__(self, fields: Sequence[FieldPlan], survey: BatchContext) -> None:
        self._names = [field.name for field in fields]
        self._ragged = {field.name for field in fields if field.is_ragged}
        # TFRecord stores a label as a list of one number. Such fields become scalars.
        self._scalars = {
            field.name
            for field in fields
            if field.may_be_scalar and _has_one_value_per_row(survey.outputs[field.name])
        }
        bucketed = _bucketed_fields(fields)
        varying = {
            field.name: survey.size_axes(field.name)
            for field in fields
            if field.size_varies or field.name in bucketed
        }
        self._specs = tuple(
            _describe(name, column, ragged=name in self._ragged, varying=varying.get(name, ()))
            for name, column in self.stack(survey).items()
        )

    def stack(self, batch: BatchContext) -> dict[str, Column]:
        """The recipe's fields in order, then the outputs that ops added, such as `image_size`."""
        return {
            name: _stack_column(
                batch.outputs[name], scalar=name in self._scalars, ragged=name in self._ragged
            )
            for name in dict.fromkeys([*self._names, *batch.outputs])
        }

    def dataset_info(self, source: Source) -> DatasetInfo:
        classes = tuple(name.encode(errors="surrogateescape") for name in source.classes or ())
        return DatasetInfo(
            source_count=source.count,
            listing_digest=source.listing_digest,
            content_digest=source.content_digest,
            fields=self._specs,
            classes=None if source.classes is None else classes,
            num_classes=source.num_classes,
            warnings=tuple(map(sendable, source.warnings)),
            part_counts=source.part_counts,
            layout=sendable(source.layout),
        )


def _bucketed_fields(fields: Sequence[FieldPlan]) -> set[str]:
    """The images and masks whose size depends on the batch's aspect-ratio bucket."""
    names: set[str] = set()
    for field in fields:
        for op in field.spec.ops:
            follows = isinstance(op, Mask | SameGeometry) and op.image in names
            if follows or isinstance(op, AspectBuckets):
                names.add(field.name)
    return names


def _describe(name: str, column: Column, *, ragged: bool, varying: tuple[int, ...]) -> FieldSpec:
    """An axis has a fixed length if all rows agree on that length and it is not in `varying`."""
    if is_nested(column):
        return describe_nested(name, column, ragged=ragged)
    if not is_numeric(column):
        items = [item for row in column for item in (row if isinstance(row, list) else [row])]
        kind = "str" if any(isinstance(item, str) for item in items) else "bytes"
        in_lists = any(isinstance(row, list) for row in column)
        return FieldSpec(name, kind, (None,) if in_lists else (), ragged=in_lists)
    shapes = [np.shape(np.atleast_1d(row) if ragged else row) for row in column]
    shape = tuple(
        lengths[0] if len(set(lengths)) == 1 and axis not in varying else None
        for axis, lengths in enumerate(zip_longest(*shapes, fillvalue=1))
    )
    return FieldSpec(name, max(column, key=np.size).dtype.name, shape, ragged)


def _has_one_value_per_row(column: Column) -> bool:
    return isinstance(column, list) and all(
        isinstance(value, np.ndarray) and value.shape == (1,) for value in column
    )


def _stack_column(column: Column, *, scalar: bool, ragged: bool) -> Column:
    """Stack rows of equal shape and type into one array. Otherwise the client gets a list."""
    if isinstance(column, np.ndarray):
        return list(column) if ragged else column
    if isinstance(column, StackedRows) and not ragged:
        is_scalar = scalar and column.array.size == len(column)
        return column.array.reshape(-1) if is_scalar else column.array
    if is_nested(column):
        return column
    rows = column
    if set(map(type, column)) != {np.ndarray}:
        is_array = [isinstance(value, np.ndarray | np.generic) for value in column]
        if not any(is_array) or not all(
            array or is_empty(value) for array, value in zip(is_array, column, strict=True)
        ):
            return [_to_builtins(value) for value in column]
        rows = [np.asarray(row, np.int64 if isinstance(row, list) else None) for row in column]
    stacked = stack_rows(rows, ragged=ragged)
    if not scalar:
        return stacked
    if isinstance(stacked, np.ndarray):
        return stacked.reshape(-1) if stacked.size == len(rows) else stacked
    return stack_rows([row.reshape(()) if row.size == 1 else row for row in rows], ragged=ragged)


def _to_builtins(value: Any) -> Any:
    """Convert a row to values that msgpack can encode."""
    if isinstance(value, list):
        return [_to_builtins(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, memoryview):
        return bytes(value)
    return sendable(value) if isinstance(value, str) else value
