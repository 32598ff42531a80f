"""Turning the objects that a user's data set returns into a tree."""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.errors import SampleError
from feedline_protocol.nested.tree import Arrays, Container, Node, Stack, Unlike, Values

_PLAIN_TYPES = frozenset({type(None), bool, int, float, bytes})
# Converting a tensor to an array takes about as long as copying this many bytes.
_MAX_BYTES_TO_STACK = 32 << 10


def take_apart(samples: Sequence[Any]) -> Node:
    """A node with one row for each sample. Raises SampleError for a value that cannot be sent."""
    try:
        return _to_node(samples)
    except RecursionError:
        raise SampleError("it holds itself, or is nested too deeply") from None


def is_pillow_image(value: Any) -> bool:
    """Does not import Pillow."""
    return (pillow := sys.modules.get("PIL.Image")) is not None and isinstance(value, pillow.Image)


def as_array(value: Any) -> NDArray[Any]:
    """The numbers of an array, a tensor or a Pillow image. Raises SampleError for other values."""
    if not (
        isinstance(value, np.ndarray | np.generic) or _is_tensor(value) or is_pillow_image(value)
    ):
        raise SampleError(
            f"it holds a {type(value).__qualname__}, which cannot be sent. Return only tuples, "
            "lists, dicts and dataclasses of arrays, tensors, Pillow images, numbers, text and None"
        )
    if isinstance(value, np.ma.MaskedArray):
        raise SampleError("it holds a masked array. Return its data and its mask as two arrays")
    array = _from_torch(value) if _is_torch(value) else np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise SampleError(
            f"it holds an array of {array.dtype}, and only arrays of numbers can be sent. Return "
            "its tolist() instead"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.name)


def _to_node(values: Sequence[Any]) -> Node:
    types = set(map(type, values))
    if _are_plain(values, types):
        return Values(list(values))
    node = _to_shared_node(values) if len(types) == 1 else None
    return node or Unlike([_to_node([value]) for value in values])


def _are_plain(values: Sequence[Any], types: set[type]) -> bool:
    """Whether msgpack can hold the values as they are."""
    if types == {list}:
        values = list(itertools.chain.from_iterable(values))
        types = set(map(type, values))
    if types == {str}:
        return all(map(str.isascii, values))
    if int in types and types <= _PLAIN_TYPES:
        integers = values if len(types) == 1 else [each for each in values if type(each) is int]
        if min(integers) < -(2**63) or max(integers) >= 2**64:
            raise SampleError("it holds an integer that does not fit in 64 bits")
    return types <= _PLAIN_TYPES


def _to_shared_node(values: Sequence[Any]) -> Node | None:
    """One node for values of one type, or None if they differ in shape."""
    first = values[0]
    if isinstance(first, str | PurePath):
        # A file name that is not UTF-8 has surrogates, which msgpack's strings cannot hold.
        texts = values if isinstance(first, str) else map(str, values)
        encoded = [str.encode(text, errors="surrogatepass") for text in texts]
        return Values(encoded, "text" if isinstance(first, str) else "path")
    if isinstance(first, list | tuple):
        return _from_sequences(values)
    if isinstance(first, Mapping):
        return _from_mappings(values)
    if dataclasses.is_dataclass(type(first)):
        return _from_dataclasses(values)
    if isinstance(first, bytes | bytearray | memoryview):
        return Values(list(map(bytes, values)))
    if isinstance(first, int | float) and not isinstance(first, np.generic):
        return _to_node(list(map(int if isinstance(first, int) else float, values)))
    return _from_arrays(values)


def _from_sequences(values: Sequence[Any]) -> Node | None:
    if len(set(map(len, values))) > 1:
        return None
    items, kind = list(map(_to_node, zip(*values, strict=True))), type(values[0])
    if fields := getattr(kind, "_fields", None):
        return Container("named tuple", items, names=(kind.__module__, kind.__name__, *fields))
    return Container("list" if issubclass(kind, list) else "tuple", items)


def _from_mappings(values: Sequence[Any]) -> Node | None:
    keys = list(values[0])
    if any(list(value) != keys for value in values):
        return None
    items = [_to_node([value[key] for value in values]) for key in keys]
    kind = type(values[0])
    is_ordered = issubclass(kind, collections.OrderedDict)
    names = () if kind in (dict, collections.OrderedDict) else (kind.__module__, kind.__name__)
    return Container("ordered dict" if is_ordered else "dict", items, _to_node(keys), names)


def _from_dataclasses(values: Sequence[Any]) -> Node | None:
    kind = type(values[0])
    fields = [field.name for field in dataclasses.fields(kind)]
    # `__post_init__` may have set attributes that are not fields.
    attributes = [
        {name: getattr(value, name) for name in fields} | getattr(value, "__dict__", {})
        for value in values
    ]
    if not isinstance(node := _from_mappings(attributes), Container):
        return None
    names = (kind.__module__, kind.__name__, *attributes[0])
    return Container("dataclass", node.items, names=names)


def _from_arrays(values: Sequence[Any]) -> Node | None:
    first, array = values[0], as_array(values[0])
    if isinstance(first, np.generic):
        return Arrays(Stack([np.array(values)]), "scalar")
    details = _details(first)
    if details and any(_details(value) != details for value in values):
        return None
    if is_pillow_image(first):
        kind, layouts = "image", {value.size for value in values}
    else:
        kind = "array" if isinstance(first, np.ndarray) else "tensor"
        layouts = {(value.dtype, *value.shape) for value in values}
    if len(layouts) > 1:
        return None
    if _is_torch(first) and len(values) > 1 and array.nbytes < _MAX_BYTES_TO_STACK:
        chunks = [as_array(sys.modules["torch"].stack(list(values)))]
    else:
        chunks = [each[None] for each in (array, *map(as_array, values[1:]))]
    return Arrays(Stack(chunks), kind, details)  # type: ignore[arg-type]


def _details(value: Any) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if is_pillow_image(value):
        details["mode"] = value.mode
        if value.mode in ("P", "PA"):
            details["palette"] = value.getpalette()
    elif _is_torch(value):
        if type(value).__module__.startswith("torchvision.tv_tensors"):
            # The attributes are plain values, except the format of boxes, which is an enum.
            options = {name: getattr(each, "value", each) for name, each in vars(value).items()}
            details = {"torchvision": type(value).__name__, "options": options}
        if value.dtype == sys.modules["torch"].bfloat16:
            details["bfloat16"] = True
    return details


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "asnumpy")


def _is_torch(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def _from_torch(tensor: Any) -> NDArray[Any]:
    if tensor.dtype == sys.modules["torch"].bfloat16:
        tensor = tensor.float()  # NumPy lacks bfloat16, and float32 holds it exactly.
    try:
        array: NDArray[Any] = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise SampleError(f"it holds a tensor that cannot be sent ({error})") from None
    return array
