"""TensorFlow's example messages, in a pool of their own so that TensorFlow can be imported too."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "float": _Field.TYPE_FLOAT,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
}


def _fields(message: descriptor_pb2.DescriptorProto, *fields: str, **options: Any) -> None:
    """Add fields given as "type name", numbered from 1."""
    for number, declaration in enumerate(fields, 1):
        kind, name = declaration.split()
        field = message.field.add(name=name, number=number, **options)
        if kind in _SCALARS:
            field.type = _SCALARS[kind]
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, kind


def _sequence_example() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    message = file.message_type.add
    repeated = _Field.LABEL_REPEATED
    _fields(message(name="BytesList"), "bytes value", label=repeated)
    _fields(message(name="FloatList"), "float value", label=repeated)
    _fields(message(name="Int64List"), "int64 value", label=repeated)
    feature = message(name="Feature", oneof_decl=[{"name": "kind"}])
    kinds = "BytesList bytes_list", "FloatList float_list", "Int64List int64_list"
    _fields(feature, *kinds, oneof_index=0)
    _fields(message(name="FeatureList"), "Feature feature", label=repeated)
    for value in ("Feature", "FeatureList"):
        mapping = message(name=f"{value}s")
        entry = mapping.nested_type.add(name="ByKeyEntry", options={"map_entry": True})
        _fields(entry, "string key", f"{value} value")
        _fields(mapping, "ByKeyEntry by_key", label=repeated)
    _fields(message(name="SequenceExample"), "Features features", "FeatureLists feature_lists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


SequenceExample = _sequence_example()
"""On the wire, an Example is a SequenceExample without feature lists."""
