"""A field as TensorFlow sees it: its spec, and its values in a form that fits the spec."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from feedline_protocol.messages import FieldSpec

ROW_SPECS = {
    "ids": FieldSpec("ids", "int64", ()),
    "names": FieldSpec("names", "str", ()),
    "mask": FieldSpec("mask", "bool", ()),
}


def spec_of(field: FieldSpec, batch_shape: tuple[int | None, ...]) -> Any:
    dtype = tf.string if field.dtype in ("str", "bytes") else tf.as_dtype(field.dtype)
    if not field.ragged:
        return tf.TensorSpec((*batch_shape, *field.shape), dtype)
    # Only the last side, such as a box's 4 or an image's channels, is trusted to be fixed.
    has_fixed_tail = len(field.shape) > 1 and field.shape[-1] is not None
    tail = field.shape[-1:] if has_fixed_tail else ()
    varying = len(field.shape) - len(tail)
    shape = (*batch_shape, *[None] * varying, *tail)
    return (
        tf.RaggedTensorSpec(shape, dtype, varying) if batch_shape else tf.TensorSpec(shape, dtype)
    )


def value_for(spec: Any, column: Any) -> Any:
    """A dense array stays as it is, and TensorFlow then shares its memory."""
    if isinstance(spec, tf.RaggedTensorSpec):
        return _ragged(spec, [_array(row, spec.dtype) for row in column])
    return _array(column, spec.dtype)


def _array(value: Any, dtype: Any) -> NDArray[Any]:
    if dtype != tf.string:
        return np.asarray(value, dtype.as_numpy_dtype)
    # As objects, since NumPy's own string types drop trailing NUL bytes.
    return np.array(_as_bytes(value), object)


def _as_bytes(text: Any) -> Any:
    if isinstance(text, list):
        return [_as_bytes(item) for item in text]
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def _ragged(spec: Any, rows: list[NDArray[Any]]) -> Any:
    depth = spec.ragged_rank
    tail = spec.shape[1 + depth :].as_list()
    nothing = np.empty((0, *tail), spec.dtype.as_numpy_dtype)
    values = np.concatenate([nothing, *(row.reshape(-1, *tail) for row in rows)])
    sides = np.array([np.atleast_1d(row).shape[:depth] for row in rows], np.int64)
    sides = sides.reshape(-1, depth)
    lengths = [np.repeat(sides[:, axis], sides[:, :axis].prod(axis=1)) for axis in range(depth)]
    flat = tf.constant(values, spec.dtype)
    return tf.RaggedTensor.from_nested_row_lengths(flat, lengths, validate=False)
