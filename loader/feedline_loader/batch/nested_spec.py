"""Describing a field of nested values, for frameworks that must know its types in advance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline_protocol.messages import FieldSpec
from feedline_protocol.nested import NESTED_DTYPE, gather, rebuild


def describe_nested(name: str, column: Any, *, ragged: bool) -> FieldSpec:
    values = rebuild(gather(column), len(column), lambda arrays: arrays.stack.joined())
    return FieldSpec(name, NESTED_DTYPE, (), ragged, parts=(_describe(name, values),))


def _describe(name: str, values: Sequence[Any]) -> FieldSpec:
    def all_are(*types: type) -> bool:
        return all(isinstance(value, types) for value in values)

    first = values[0]
    if all_are(str) or all_are(bytes):
        return FieldSpec(name, type(first).__name__, ())
    if all_are(int, float, np.ndarray, np.generic) and len(set(map(np.ndim, values))) == 1:
        axes = zip(*map(np.shape, values), strict=True)
        shape = tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in axes)
        return FieldSpec(name, np.result_type(*{np.asarray(v).dtype for v in values}).name, shape)
    if all_are(list, tuple) and len(set(map(len, values))) == 1:
        names = getattr(first, "_fields", None) or map(str, range(len(first)))
        parts = map(_describe, names, zip(*values, strict=True))
        return FieldSpec(name, "tuple", (), parts=tuple(parts))
    has_one_set_of_keys = all_are(dict) and all(value.keys() == first.keys() for value in values)
    if has_one_set_of_keys and all(isinstance(key, str) and key.isprintable() for key in first):
        items = tuple(_describe(key, [value[key] for value in values]) for key in first)
        return FieldSpec(name, "dict", (), parts=items)
    return FieldSpec(name, "mixed", ())
