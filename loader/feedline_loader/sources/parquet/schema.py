"""The columns of a Parquet schema. Each value in a struct is a column, such as `objects.bbox`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

_TEXT_IDS = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view())}
_BYTES_IDS = {kind.id for kind in (pa.binary(), pa.binary(1), pa.large_binary(), pa.binary_view())}


class Leaf(NamedTuple):
    """One stored column."""

    type: pa.DataType
    """The type of a single value."""
    depth: int
    """How many lists the values are nested in."""
    classes: tuple[str, ...] | None
    """The names of a Hugging Face `ClassLabel`."""

    @property
    def is_text(self) -> bool:
        return self.type.id in _TEXT_IDS

    @property
    def is_bytes(self) -> bool:
        return self.type.id in _BYTES_IDS

    @property
    def is_number(self) -> bool:
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        return any(is_kind(self.type) for is_kind in kinds)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Only for numbers."""
        scalar_type: type[np.generic] = self.type.to_pandas_dtype()
        return np.dtype(scalar_type)


def leaves_of(schema: pa.Schema) -> list[tuple[str, Leaf]]:
    """The columns, in the order in which the file numbers them."""
    try:
        features = msgspec.json.decode((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, msgspec.DecodeError):
        features = {}
    return [
        leaf
        for field in schema
        for leaf in _walk(field.name, field.type, 0, _member(features, field.name))
    ]


def _walk(name: str, kind: pa.DataType, depth: int, feature: Any) -> Iterator[tuple[str, Leaf]]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from _walk(name, kind.storage_type, depth, feature)
    elif pa.types.is_dictionary(kind):
        yield from _walk(name, kind.value_type, depth, feature)
    elif pa.types.is_struct(kind):
        for field in kind:
            member = _member(feature, field.name)
            yield from _walk(f"{name}.{field.name}", field.type, depth, member)
    elif kind.num_fields:  # A list, or a map, which is a list of structs of `key` and `value`.
        yield from _walk(name, kind.field(0).type, depth + 1, feature)
    else:
        feature = _element(feature)
        is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        names = feature.get("names") if is_class_label and pa.types.is_integer(kind) else None
        yield name, Leaf(kind, depth, tuple(map(str, names)) if names else None)


def _member(feature: Any, name: str) -> Any:
    feature = _element(feature)
    return feature.get(name) if isinstance(feature, dict) else None


def _element(feature: Any) -> Any:
    """A Hugging Face feature without the lists around it, which `datasets` writes in two ways."""
    if isinstance(feature, list) and feature:
        return _element(feature[0])
    if isinstance(feature, dict) and "_type" in feature and "feature" in feature:
        return _element(feature["feature"])
    return feature
