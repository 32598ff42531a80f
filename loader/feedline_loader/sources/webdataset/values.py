"""Turns a member's bytes into a column's value, by the member's extension."""

import io
import json
from enum import IntFlag
from typing import Any

import msgspec
import numpy as np

from feedline_protocol.errors import SampleError

_TEXT = ("txt", "text", "transcript", "html", "htm")
_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_JSON = ("json", "jsn")
_MAX_DEPTH = 8


class Kinds(IntFlag):
    """What a JSON value holds, apart from lists and nulls. Cached indexes store these numbers."""

    BOOL = 1
    INT = 2
    FLOAT = 4
    TEXT = 8
    OBJECT = 16
    """Or a list that is not an array: one with nulls, or with rows of different lengths."""


# Plain numbers, because operations on flags are slow.
_KIND_OF_TYPE = {
    kind: flag.value for kind, flag in zip((bool, int, float, str, dict), Kinds, strict=True)
}


def last_part(extension: str) -> str:
    return extension.rpartition(".")[2]


def is_json(extension: str) -> bool:
    return last_part(extension) in _JSON


def is_number(extension: str) -> bool:
    return last_part(extension) in _NUMBERS


def is_binary(extension: str) -> bool:
    """Whether the column's values are the stored bytes."""
    return last_part(extension) not in (*_TEXT, *_NUMBERS, *_JSON, "npy")


def is_text(extension: str) -> bool:
    return last_part(extension) in (*_TEXT, *_JSON)


def member_value(extension: str, data: bytes | memoryview) -> Any:
    """The value of a member that is not binary. A whole JSON member is its text."""
    if last_part(extension) == "npy":
        return _parse_array(data)
    if is_number(extension):
        value = parse_number(data)
        return json_value(value, kinds_of(value))
    return _parse_text(data)


def parse_number(data: bytes | memoryview) -> Any:
    """A member such as `cls`, as a JSON value: a number, a list, a class name, or None if empty."""
    try:
        return int(bytes(data))
    except ValueError:
        text = _parse_text(data).strip()
    try:
        return msgspec.json.decode(text, type=float | list[int | float])
    except msgspec.DecodeError:
        return text or None


def parse_json(data: bytes | memoryview) -> Any:
    try:
        # Not msgspec, which refuses the NaN that Python's writers store for a missing number.
        return json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise SampleError(f"is not JSON ({error})") from None


def find_value(document: Any, path: str) -> Any:
    """The value at a dotted path, or None. A name in the document may itself contain dots."""
    if not isinstance(document, dict):
        return None
    if path in document:
        return document[path]
    for dot in (at for at, character in enumerate(path) if character == "."):
        if (value := find_value(document.get(path[:dot]), path[dot + 1 :])) is not None:
            return value
    return None


def note_kinds(document: Any, name: str, kinds: dict[str, int], depth: int = 0) -> None:
    """Add the path of each value in a JSON object to `kinds`, with `name` as its first part."""
    if type(document) is dict and depth < _MAX_DEPTH:
        for key, value in document.items():
            path = f"{name}.{key}"
            kinds[path] = kinds.get(path, 0) | kinds_of(value)
            if type(value) is dict:
                note_kinds(value, path, kinds, depth + 1)


def kinds_of(value: Any) -> int:
    if type(value) is int and not -(2**63) <= value < 2**63:
        return Kinds.TEXT.value  # Such as a hash, which a float would round.
    if type(value) is not list:
        return _KIND_OF_TYPE.get(type(value), 0)
    while (types := set(map(type, value))) == {list} and len(set(map(len, value))) == 1:
        value = [item for row in value for item in row]
    return sum({_KIND_OF_TYPE.get(kind, Kinds.OBJECT.value) for kind in types})


def json_dtype(kinds: int) -> str:
    if kinds & (Kinds.TEXT | Kinds.OBJECT):
        return "str"
    return "float64" if kinds & Kinds.FLOAT else "bool" if kinds == Kinds.BOOL else "int64"


def json_value(value: Any, kinds: int) -> Any:
    """A JSON value in its column's type. `kinds` says what the column holds in all samples.

    So a 1 among fractions is a float, and a number among strings is text, in every batch.
    """
    if value is None:
        return None
    if (dtype := json_dtype(kinds)) == "str":
        is_list = isinstance(value, list) and not kinds & Kinds.OBJECT
        return list(map(_as_text, value)) if is_list else _as_text(value)
    try:
        with np.errstate(over="raise"):
            return np.array(value, dtype, ndmin=1)
    except (ArithmeticError, TypeError, ValueError):
        raise SampleError(
            f"has the value {_as_text(value):.80}, which is not an array of {dtype}. "
            "Read the whole member as text"
        ) from None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parse_text(data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise SampleError("is not UTF-8 text") from None


def _parse_array(data: bytes | memoryview) -> Any:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises many kinds of error.
        raise SampleError(f"is not a readable .npy file ({error})") from None
    if array.dtype.kind not in "biuf":
        raise SampleError(f"is an array of {array.dtype}, not of numbers")
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
