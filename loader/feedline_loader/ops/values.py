"""Ops on numbers and text, and `Ragged` and `Pad`, which batch samples of unequal size."""

import contextlib
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from feedline_loader.planning.field import OpContext, value_op
from feedline_loader.planning.steps import Array
from feedline_loader.row_errors import map_rows, reject_rows
from feedline_protocol import ops
from feedline_protocol.columns import Column, common_dtype, is_empty
from feedline_protocol.errors import RecipeError, SampleError
from feedline_protocol.nested import NestedRow


def as_numbers(value: Any, description: str) -> Array:
    """One row's value as an array, for an op that cannot work on text."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if value is None:
        raise SampleError(f"the record lacks {description}")
    if isinstance(value, NestedRow):
        raise SampleError(
            f"{description} holds nested values, and its ops need numbers; name one of the values, "
            'as in Field(column="label.boxes")'
        )
    if is_empty(value):
        return np.empty(0, np.int64)
    if isinstance(value, list) and isinstance(value[0], np.ndarray):
        raise SampleError(
            f"{description} is a TFRecord feature list whose time steps differ in length; "
            "use a collate_fn"
        )
    raise SampleError(
        f"{description} holds text or bytes, and its ops need numbers; "
        "start the field with Decode, RawPixels or Text, or name another column"
    )


def numeric_rows(column: Column, context: OpContext) -> list[Array]:
    return map_rows(lambda value: as_numbers(value, repr(context.field)), column)


def stack_if_uniform(column: Column) -> Array | None:
    """The column as one array, if its rows are arrays of one shape and type."""
    if isinstance(column, np.ndarray):
        return column
    if set(map(type, column)) != {np.ndarray}:
        return None
    (_, shape), *others = {(row.dtype, row.shape) for row in column}
    return np.array(column) if shape and not others else None


def _elementwise(function: Callable[[Array], Array], column: Column, context: OpContext) -> Column:
    # If the whole batch fails, run row by row below to find the bad samples.
    with contextlib.suppress(SampleError):
        if (stacked := stack_if_uniform(column)) is not None:
            return function(stacked) if stacked is column else list(function(stacked))
    return map_rows(function, numeric_rows(column, context))


def cast_exactly(values: Array, dtype: DTypeLike, field: str) -> Array:
    """Cast, or raise SampleError if an integer type would change a value or a float overflows."""
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype, copy=False)
    is_float = converted.dtype.kind == "f"
    lost = np.isinf(converted) & np.isfinite(values) if is_float else converted != values
    if lost.any():
        raise SampleError(
            f"{field!r} has the value {values[lost].flat[0]}, which {converted.dtype} cannot "
            "hold; Cast to a type that can"
        )
    return converted


@value_op(ops.Cast)
def cast(op: ops.Cast, column: Column, context: OpContext) -> Column:
    return _elementwise(partial(cast_exactly, dtype=op.dtype, field=context.field), column, context)


@value_op(ops.Offset)
def offset(op: ops.Offset, column: Column, context: OpContext) -> Column:
    def add(values: Array) -> Array:
        if values.dtype.kind == "f":
            return np.asarray(values + op.by)
        if isinstance(op.by, float):
            return np.asarray(values + op.by, np.float32)
        if not -(2**63) <= op.by < 2**63:
            op.refuse("by", "must fit in 64 bits")
        wide = np.asarray(values.astype(np.int64) + op.by)
        return wide if values.dtype == bool else cast_exactly(wide, values.dtype, context.field)

    return _elementwise(add, column, context)


@value_op(ops.Reshape)
def reshape(op: ops.Reshape, column: Column, context: OpContext) -> Column:
    def reshape_row(value: Any, stored_shape: Any) -> Array:
        values = as_numbers(value, repr(context.field))
        shape = op.shape
        if shape is None:
            shape = tuple(as_numbers(stored_shape, repr(op.shape_column)).ravel().tolist())
        try:
            return values.reshape(shape)
        except (ValueError, TypeError):
            raise SampleError(
                f"the {values.size} values of {context.field!r} do not fill the shape {shape}"
            ) from None

    shapes = context.batch.columns[op.shape_column] if op.shape_column else [None] * len(column)
    return map_rows(reshape_row, column, shapes)


@value_op(ops.RandomRow)
def random_row(op: ops.RandomRow, column: Column, context: OpContext) -> Column:
    def choose(value: Any, fraction: float) -> Any:
        if not isinstance(value, list) and not (isinstance(value, np.ndarray) and value.ndim):
            return value
        if len(value) == 0:
            raise SampleError(f"{context.field!r} has no rows to choose from")
        return value[int(fraction * len(value))]

    return map_rows(choose, column, context.draws.uniform())


@value_op(ops.Noise)
def noise(op: ops.Noise, column: Column, context: OpContext) -> Column:
    shape = (op.shape,) if isinstance(op.shape, int) else op.shape
    values = op.mean + op.std * context.draws.normals(math.prod(shape))
    return values.astype(np.float32).reshape(-1, *shape)


@value_op(ops.Text)
def text(op: ops.Text, column: Column, context: OpContext) -> Column:
    def decode(value: Any) -> Any:
        if isinstance(value, list) or is_empty(value):
            return [decode(item) for item in value]
        if isinstance(value, str):
            return value
        if not isinstance(value, bytes | memoryview):
            raise SampleError(f"{context.field!r} holds numbers, not text; remove its Text op")
        try:
            return str(value, op.encoding)
        except UnicodeDecodeError:
            raise SampleError(
                f"{context.field!r} is not {op.encoding} text; set Text(encoding=...)"
            ) from None
        except LookupError:
            raise RecipeError(f"Text: there is no text encoding {op.encoding!r}.") from None

    return map_rows(decode, column)


@value_op(ops.Ragged)
def ragged(op: ops.Ragged, column: Column, context: OpContext) -> Column:
    # A source returns a stored list of one string as the bare string, so restore the list.
    return [[value] if isinstance(value, str | bytes | memoryview) else value for value in column]


@value_op(ops.Pad)
def pad(op: ops.Pad, column: Column, context: OpContext) -> Column:
    name, batch = context.field, context.batch
    rows = [np.atleast_1d(values) for values in numeric_rows(column, context)]

    def reject(is_bad: ArrayLike, problem: str) -> None:
        reject_rows(is_bad, lambda row: f"{name!r} has the shape {rows[row].shape}, {problem}")

    ndims = [row.ndim for row in rows]
    ndim = statistics.mode(ndims)
    reject(np.not_equal(ndims, ndim), f"but others have {ndim} axes; only Ragged() can batch them")
    shapes = np.array([row.shape for row in rows], np.int64)
    axes = list(batch.size_axes(name))
    if name in batch.plans:
        batch.outputs[f"{name}_size"] = shapes[:, axes]
    elif name not in batch.mask_fields:
        if isinstance(op.length, tuple):
            op.refuse("length", f"must be one number for {name!r}, which is not an image")
        batch.outputs[f"{name}_length"] = shapes[:, 0]

    shape = shapes.max(axis=0)
    if op.length is not None:
        shape[axes] = op.length
        too_long = (shapes > shape).any(axis=1)
        reject(too_long, f"more than Pad(length={op.length}); raise length, or leave length out")
    batch.limits.check_batch(len(rows), len(rows) * int(shape.prod()) * rows[0].itemsize)
    padded = np.full((len(rows), *shape), _fill_value(op, rows, name))
    for target, row in zip(padded, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return padded


def _fill_value(op: ops.Pad, rows: list[Array], field: str) -> Array:
    dtype = common_dtype(rows)
    with np.errstate(invalid="ignore"):
        value = np.array(op.value).astype(dtype)
    if dtype.kind != "f" and value != op.value and any(row.size for row in rows):
        raise RecipeError(
            f"Pad: field {field!r} is {dtype}, which cannot hold the value {op.value}. "
            "Choose another value, or Cast first."
        )
    return value
