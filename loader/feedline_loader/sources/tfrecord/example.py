"""Reads and writes record payloads. Parsing anything but a tf.train.Example raises DecodeError."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

try:
    # A fast C parser for common payloads. It returns None if a payload needs protobuf.
    from feedline_loader.storage._read import fast_feature_values
except ImportError:  # Installed without a compiler, so protobuf parses everything.

    def fast_feature_values(payload: memoryview, keys: tuple[str, ...], /) -> list[Any] | None:
        return None


_DTYPES = {"float_list": "<f4", "int64_list": "=i8"}
_Field = descriptor_pb2.FieldDescriptorProto


def _add_fields(message: descriptor_pb2.DescriptorProto, *fields: str, **options: Any) -> None:
    """Add fields given as "type name", numbered from 1."""
    for number, declaration in enumerate(fields, 1):
        kind, name = declaration.split()
        field = message.field.add(name=name, number=number, **options)
        if kind.islower():  # As in a .proto file, scalar types are in lower case.
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, kind


def _define_sequence_example() -> Any:
    """TensorFlow's message class, in a private pool to avoid a name clash with TensorFlow."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    message = file.message_type.add
    repeated = _Field.LABEL_REPEATED
    _add_fields(message(name="BytesList"), "bytes value", label=repeated)
    _add_fields(message(name="FloatList"), "float value", label=repeated)
    _add_fields(message(name="Int64List"), "int64 value", label=repeated)
    feature = message(name="Feature", oneof_decl=[{"name": "kind"}])
    kinds = "BytesList bytes_list", "FloatList float_list", "Int64List int64_list"
    _add_fields(feature, *kinds, oneof_index=0)
    _add_fields(message(name="FeatureList"), "Feature feature", label=repeated)
    for value in ("Feature", "FeatureList"):
        mapping = message(name=f"{value}s")
        entry = mapping.nested_type.add(name="ByKeyEntry", options={"map_entry": True})
        _add_fields(entry, "string key", f"{value} value")
        _add_fields(mapping, "ByKeyEntry by_key", label=repeated)
    _add_fields(message(name="SequenceExample"), "Features features", "FeatureLists feature_lists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


SequenceExample = _define_sequence_example()
"""On the wire, an Example is a SequenceExample without feature lists."""


def feature_keys(payload: memoryview) -> set[str]:
    example = _parse(payload)
    return {*example.features.by_key, *example.feature_lists.by_key}


def feature_values(payload: memoryview, keys: tuple[str, ...]) -> list[Any]:
    """A value for each key, or None where the record has none."""
    return fast_feature_values(payload, keys) or protobuf_values(payload, keys)


def protobuf_values(payload: memoryview, keys: tuple[str, ...]) -> list[Any]:
    example = _parse(payload)
    features, feature_lists = example.features.by_key, example.feature_lists.by_key
    values = []
    for key in keys:
        if key in features:
            values.append(_concatenate([features[key]]))
        elif key in feature_lists:
            values.append(_feature_list_value(feature_lists[key].feature))
        else:
            values.append(None)
    return values


def _parse(payload: memoryview) -> Any:
    try:
        return SequenceExample.FromString(payload)
    except UnicodeDecodeError as error:
        # Only protobuf's pure-Python implementation raises this error. Importing Paddle selects
        # that implementation, for child processes too.
        raise DecodeError(str(error)) from None


def _feature_list_value(steps: Sequence[Any]) -> Any:
    """The value of a SequenceExample's feature list, which has one feature per time step.

    If all steps have the same type and length, they are concatenated, and a `Reshape` op can
    separate them again. Otherwise the result is a list with one value per step.
    """
    kinds = [step.WhichOneof("kind") for step in steps]
    layouts = {
        (kind, kind and len(getattr(step, kind).value))
        for step, kind in zip(steps, kinds, strict=True)
    }
    if len(layouts) == 1:
        return _concatenate(steps)
    return [_concatenate([step]) for step in steps]


def _concatenate(features: Sequence[Any]) -> Any:
    kind = features[0].WhichOneof("kind")
    if kind is None:
        return None
    items = [item for feature in features for item in getattr(feature, kind).value]
    if kind in _DTYPES:
        return np.array(items, _DTYPES[kind])
    return items[0] if len(items) == 1 else items


FeatureValue = bytes | Sequence[int] | Sequence[float] | Sequence[bytes] | NDArray[Any]


def encode_example(features: Mapping[str, FeatureValue]) -> bytes:
    """A tf.train.Example. A list of numbers is float32 unless it is empty or all integers."""
    example = SequenceExample()
    for key, values in features.items():
        feature = example.features.by_key[key]
        items = [values] if isinstance(values, bytes) else values
        if isinstance(items, np.ndarray):
            kind = feature.float_list if items.dtype.kind == "f" else feature.int64_list
            kind.value.extend(items.ravel().tolist())
        elif all(isinstance(item, Integral) for item in items):
            feature.int64_list.value.extend(items)
        elif isinstance(items[0], bytes):
            feature.bytes_list.value.extend(items)
        else:
            feature.float_list.value.extend(items)
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload
