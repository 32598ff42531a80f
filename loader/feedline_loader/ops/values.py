"""Ops on numbers and text."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_loader.engines.steps import Array
from feedline_loader.failures import each_row
from feedline_loader.ops.registry import Scope, value_op
from feedline_loader.sources.base import Column
from feedline_protocol import ops
from feedline_protocol.errors import BatchError, RecipeError, SampleError


def numbers(value: Any, what: str) -> Array:
    """One row's value as an array, for an op that cannot work on text."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if value is None:
        raise SampleError(f"the record lacks {what}")
    if isinstance(value, list) and not value:
        return np.empty(0, np.int64)
    raise BatchError(
        f"{what} holds text or bytes, and its ops need numbers. "
        "Start the field with Decode, RawPixels or Text, or name another column."
    )


def _elementwise(function: Callable[[Array], Array], column: Column, scope: Scope) -> Column:
    if isinstance(column, np.ndarray):
        return function(column)
    return [function(numbers(value, f"Field {scope.field!r}")) for value in column]


@value_op(ops.Cast)
def cast(op: ops.Cast, column: Column, scope: Scope) -> Column:
    def exactly(values: Array) -> Array:
        with np.errstate(invalid="ignore"):
            converted = values.astype(op.dtype, copy=False)
        if converted.dtype.kind != "f" and (changed := converted != values).any():
            raise BatchError(
                f"Field {scope.field!r} has the value {values[changed].flat[0]}, which {op.dtype} "
                "cannot hold. Cast to a wider type."
            )
        return converted

    return _elementwise(exactly, column, scope)


@value_op(ops.Offset)
def offset(op: ops.Offset, column: Column, scope: Scope) -> Column:
    return _elementwise(lambda values: np.asarray(values + op.by), column, scope)


@value_op(ops.Reshape)
def reshape(op: ops.Reshape, column: Column, scope: Scope) -> Column:
    def reshaped(value: Any, stored_shape: Any) -> Array:
        values = numbers(value, f"Field {scope.field!r}")
        shape = op.shape
        if shape is None:
            shape = tuple(numbers(stored_shape, repr(op.shape_column)).ravel().tolist())
        try:
            return values.reshape(shape)
        except (ValueError, TypeError):
            raise SampleError(
                f"the {values.size} values of {scope.field!r} do not fill the shape {shape}"
            ) from None

    shapes = scope.batch.columns[op.shape_column] if op.shape_column else [None] * len(column)
    return each_row(reshaped, column, shapes)


@value_op(ops.RandomRow)
def random_row(op: ops.RandomRow, column: Column, scope: Scope) -> Column:
    def chosen(value: Any, place: float) -> Any:
        if not isinstance(value, list | np.ndarray):
            return value
        if len(value) == 0:
            raise SampleError(f"{scope.field!r} has no rows to choose from")
        return value[int(place * len(value))]

    return each_row(chosen, column, scope.draws.uniform())


@value_op(ops.Noise)
def noise(op: ops.Noise, column: Column, scope: Scope) -> Column:
    shape = (op.shape,) if isinstance(op.shape, int) else op.shape
    values = op.mean + op.std * scope.draws.normal(math.prod(shape))
    return values.astype(np.float32).reshape(-1, *shape)


@value_op(ops.Text)
def text(op: ops.Text, column: Column, scope: Scope) -> Column:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        if isinstance(value, str):
            return value
        if not isinstance(value, bytes | memoryview):
            raise BatchError(f"Field {scope.field!r} holds numbers, not text. Remove its Text op.")
        try:
            return str(value, op.encoding)
        except UnicodeDecodeError:
            raise SampleError(
                f"{scope.field!r} is not {op.encoding} text; set Text(encoding=...)"
            ) from None
        except LookupError:
            raise RecipeError(f"Text: there is no text encoding {op.encoding!r}.") from None

    return each_row(decoded, column)
