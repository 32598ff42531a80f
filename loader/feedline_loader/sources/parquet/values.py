"""Converts Arrow's values to those that a source gives for its rows.

Lists of numbers become arrays where they are rectangular and have no nulls, and Python lists
otherwise. Every value is a copy, so that a batch does not keep its row groups in memory.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from feedline_loader.sources.parquet.schema import Leaf


def convert(scalar: pa.Scalar, leaf: Leaf) -> Any:
    """`scalar` was read for one stored column, so each struct in it has a single field."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return convert(scalar[0], leaf)
    if isinstance(scalar.type, pa.FixedShapeTensorType):
        return np.array(scalar.to_numpy())
    if isinstance(scalar, pa.ExtensionScalar | pa.DictionaryScalar):
        return convert(scalar.value, leaf)
    if isinstance(scalar, pa.ListScalar):
        return _convert_list(scalar.values, leaf)
    if leaf.is_bytes or leaf.is_text:
        return scalar.as_py()
    if leaf.is_number:
        return leaf.dtype.type(scalar.as_py())
    if isinstance(scalar, pa.DurationScalar):
        return f"{scalar.value} {scalar.type.unit}"
    # Dates, times and decimals have no type in a batch, so they are given as text.
    return scalar.cast(pa.string()).as_py()


def convert_all(array: pa.ChunkedArray, leaf: Leaf) -> list[Any]:
    """Much faster than `convert` for plain numbers and text."""
    if leaf.is_number and array.type == leaf.type and not array.null_count:
        return list(array.to_numpy())
    if leaf.is_text and (array.type == leaf.type or pa.types.is_dictionary(array.type)):
        return list(array.cast(pa.large_string()).to_pylist())
    return [convert(scalar, leaf) for scalar in array]


def _convert_list(items: pa.Array, leaf: Leaf) -> Any:
    if leaf.is_number and items.type == leaf.type and not items.null_count:
        return items.to_numpy(zero_copy_only=False).copy()
    values = [convert(item, leaf) for item in items]
    are_arrays = all(isinstance(value, np.ndarray | np.generic) for value in values)
    if leaf.is_number and are_arrays and len({value.shape for value in values}) <= 1:
        return np.array(values, leaf.dtype)
    return values
