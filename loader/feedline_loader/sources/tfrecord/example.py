"""The values in one record's payload. A payload that is no Example raises DecodeError."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from feedline_loader.sources.tfrecord.schema import SequenceExample

try:
    from feedline_loader.sources.tfrecord._example import plain_values
except ImportError:  # Installed without a compiler: the same values, more slowly.

    def plain_values(payload: memoryview, keys: tuple[str, ...], /) -> list[Any] | None:
        return None


_DTYPES = {"float_list": "<f4", "int64_list": "=i8"}


def feature_keys(payload: memoryview) -> set[str]:
    example = _parsed(payload)
    return {*example.features.by_key, *example.feature_lists.by_key}


def feature_values(payload: memoryview, keys: tuple[str, ...]) -> list[Any]:
    """A value for each key, or None where the record has none."""
    return plain_values(payload, keys) or protobuf_values(payload, keys)


def protobuf_values(payload: memoryview, keys: tuple[str, ...]) -> list[Any]:
    example = _parsed(payload)
    features, feature_lists = example.features.by_key, example.feature_lists.by_key
    values = []
    for key in keys:
        if key in features:
            values.append(_joined([features[key]]))
        elif key in feature_lists:
            values.append(_steps(feature_lists[key].feature))
        else:
            values.append(None)
    return values


def _parsed(payload: memoryview) -> Any:
    try:
        return SequenceExample.FromString(payload)
    except UnicodeDecodeError as error:
        # From the pure-Python protobuf, which importing Paddle selects for child processes too.
        raise DecodeError(str(error)) from None


def _steps(steps: Sequence[Any]) -> Any:
    """Steps that are alike are joined, since a shape tells them apart again."""
    kinds = [step.WhichOneof("kind") for step in steps]
    layouts = {
        (kind, kind and len(getattr(step, kind).value))
        for step, kind in zip(steps, kinds, strict=True)
    }
    if len(layouts) == 1:
        return _joined(steps)
    return [_joined([step]) for step in steps]


def _joined(features: Sequence[Any]) -> Any:
    kind = features[0].WhichOneof("kind")
    if kind is None:
        return None
    items = [item for feature in features for item in getattr(feature, kind).value]
    if kind in _DTYPES:
        return np.array(items, _DTYPES[kind])
    return items[0] if len(items) == 1 else items
