"""Turning a tree back into samples. No module is imported, and no class's own code runs."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from feedline_protocol.errors import ProtocolError
from feedline_protocol.nested.tree import Arrays, Container, Node, Values

Leaves = Callable[[Arrays], Iterable[Any]]
"""Gives the value of each row of a node."""
Fill = Callable[[Container], Callable[[Sequence[Any]], Any]]
"""Gives a function that makes a node's container from the container's items."""


def fill_container(node: Container) -> Callable[[Sequence[Any]], Any]:
    """The default `Fill`. A dataclass becomes a named tuple, and any other mapping a dict."""
    if node.kind in ("named tuple", "dataclass"):
        return functools.partial(tuple.__new__, _named_tuple_class(*node.names))
    if node.keys is None:
        return list if node.kind == "list" else tuple
    keys = rebuild(node.keys, len(node.items), lambda arrays: arrays.stack.joined())
    mapping = dict if node.kind == "dict" else collections.OrderedDict
    return lambda items: mapping(zip(keys, items, strict=True))


def rebuild(node: Node, count: int, leaves: Leaves, fill: Fill = fill_container) -> list[Any]:
    """The value of each of the node's `count` rows."""
    try:
        rows = _rebuild(node, count, leaves, fill)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ProtocolError(f"The server sent a malformed sample: {error!r:.300}") from error
    if len(rows) != count:
        raise ProtocolError(f"The server sent {len(rows)} values for {count} samples.")
    return rows


def _rebuild(node: Node, count: int, leaves: Leaves, fill: Fill) -> list[Any]:
    if isinstance(node, Values):
        if node.kind == "plain":
            return list(node.values)
        texts = [value.decode(errors="surrogatepass") for value in node.values]
        return texts if node.kind == "text" else list(map(Path, texts))
    if isinstance(node, Arrays):
        return list(leaves(node))
    if isinstance(node, Container):
        items = [_rebuild(item, count, leaves, fill) for item in node.items]
        return list(map(fill(node), zip(*items, strict=True) if items else [()] * count))
    return [_rebuild(row, 1, leaves, fill)[0] for row in node.rows]


def classes_named(base: type, module: str, name: str) -> list[Any]:
    """The subclasses of `base` with that name that this process has defined, the newest first."""
    classes: list[Any] = [base]
    seen: set[int] = set()
    for parent in classes:
        children: list[Any] = type.__subclasses__(parent)
        new = [each for each in children if id(each) not in seen]
        seen.update(map(id, new))
        classes += new
    return [each for each in classes[::-1] if each.__name__ == name and each.__module__ == module]


def _named_tuple_class(module: str, name: str, *fields: str) -> Any:
    """The newest such class that this process has defined, or else a new class like it."""
    classes = classes_named(tuple, module, name)
    found = (each for each in classes if getattr(each, "_fields", None) == fields)
    return next(found, None) or _new_named_tuple_class(name, fields)


@functools.lru_cache
def _new_named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
