"""Giving samples back in the script's own dataclasses and dict classes."""

import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from feedline_protocol.nested import Container, classes_named, fill_container


class OwnClasses:
    """Uses only classes that this process has already defined, so nothing is imported."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnClasses, ()

    def fill(self, node: Container) -> Callable[[Sequence[Any]], Any]:
        """Like `fill_container`, which is used if the node's class is not found."""
        plain = fill_container(node)
        if not node.names or node.kind == "named tuple":
            return plain
        if (key := (node.kind, *node.names[:2])) not in self._found:
            self._found[key] = _find(*key)
        if (own := self._found[key]) is None:
            return plain
        if node.kind == "dataclass":
            return functools.partial(_to_dataclass, own, node.names[2:])
        return lambda items: _to_mapping(own, plain(items))


def _find(kind: str, module: str, name: str) -> Any:
    for each in classes_named(object, module, name):
        if kind == "dataclass" and dataclasses.is_dataclass(each):
            return each
        if kind != "dataclass" and issubclass(each, dict | UserDict):
            with suppress(TypeError):  # The class cannot be made without arguments.
                return type(each())
    return None


def _to_dataclass(own: type, names: Sequence[str], items: Sequence[Any]) -> Any:
    """Skips `__init__`, because `__post_init__` has already run on these values."""
    sample: Any = object.__new__(own)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(sample, name, item)
    return sample


def _to_mapping(own: type, items: dict[Any, Any]) -> Any:
    sample = own()
    for key, item in items.items():
        sample[key] = item
    return sample
