"""The tree that holds several samples, and selecting and joining its rows.

Every node has one row for each sample. Samples of one structure share all their nodes, so the work
of moving them is done once for a batch, and not once for each sample.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

WHOLE_SAMPLE = "sample"
"""The column that holds a data set's sample as it is."""
NESTED_DTYPE = "object"
"""The `FieldSpec.dtype` of a field of nested values."""


class Stack:
    """An array that is kept in chunks along its first axis, to join the chunks in the last copy."""

    __slots__ = ("chunks",)

    def __init__(self, chunks: list[NDArray[Any]]) -> None:
        self.chunks = chunks

    def joined(self) -> NDArray[Any]:
        if len(self.chunks) > 1:
            self.chunks = [np.concatenate(self.chunks)]
        return self.chunks[0]


class Values(msgspec.Struct, tag="values"):
    """For each row: None, a bool, a number, a string, bytes, or a list of those."""

    values: list[Any]
    kind: Literal["plain", "text", "path"] = "plain"
    """The values of the other kinds are UTF-8 bytes that may hold surrogates."""


class Arrays(msgspec.Struct, tag="arrays"):
    """For each row: an array, a NumPy scalar, a tensor or a Pillow image, all of one shape."""

    stack: Stack
    kind: Literal["array", "scalar", "tensor", "image"]
    details: dict[str, Any] = {}
    """What the numbers do not say, such as an image's mode."""


class Container(msgspec.Struct, tag="container"):
    """For each row: a container of the same kind, length and keys."""

    kind: Literal["tuple", "list", "dict", "ordered dict", "named tuple", "dataclass"]
    items: "list[Node]"
    keys: "Node | None" = None
    """For a dict: a node with one row for each key."""
    names: tuple[str, ...] = ()
    """The module and name of a class that is not built in. Then the fields, unless it is a dict."""


class Unlike(msgspec.Struct, tag="unlike"):
    """Values that differ in type or shape: one node of one row for each."""

    rows: "list[Node]"


Node = Values | Arrays | Container | Unlike


@dataclass(eq=False, slots=True)
class Tree:
    node: Node
    count: int
    nbytes: int


class NestedRow(NamedTuple):
    """One sample in a column. A list of these can be filtered and sliced like any other column."""

    tree: Tree
    row: int

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes // self.tree.count


def rows_of(node: Node, count: int, nbytes: int) -> list[NestedRow]:
    """The column of a tree with `count` rows that takes up `nbytes`."""
    tree = Tree(node, count, nbytes)
    return list(map(NestedRow._make, zip(itertools.repeat(tree), range(count))))


def is_nested(column: Any) -> bool:
    return isinstance(column, list) and bool(column) and isinstance(column[0], NestedRow)


def gather(column: Sequence[NestedRow]) -> Node:
    """One node that holds a column's rows. No array is copied."""
    nodes, counts, start = [], [], 0
    for stop, (tree, row) in enumerate(column, 1):
        if stop == len(column) or column[stop] != (tree, row + 1):
            count, start = stop - start, stop
            is_whole = count == tree.count
            nodes.append(tree.node if is_whole else _slice(tree.node, row + 1 - count, row + 1))
            counts.append(count)
    return _concatenate(nodes, counts)


def _slice(node: Node, start: int, stop: int) -> Node:
    if isinstance(node, Values):
        return Values(node.values[start:stop], node.kind)
    if isinstance(node, Arrays):
        return Arrays(Stack([node.stack.joined()[start:stop]]), node.kind, node.details)
    if isinstance(node, Container):
        items = [_slice(item, start, stop) for item in node.items]
        return Container(node.kind, items, node.keys, node.names)
    return _concatenate(node.rows[start:stop], [1] * (stop - start))


def _concatenate(nodes: list[Any], counts: list[int]) -> Node:
    first: Node = nodes[0]
    if len(nodes) == 1:
        return first
    layout = _layout(first)
    if isinstance(first, Unlike) or any(_layout(node) != layout for node in nodes):
        parts = zip(nodes, counts, strict=True)
        return Unlike([_slice(node, row, row + 1) for node, n in parts for row in range(n)])
    if isinstance(first, Values):
        return Values([value for node in nodes for value in node.values], first.kind)
    if isinstance(first, Arrays):
        chunks = [chunk for node in nodes for chunk in node.stack.chunks]
        return Arrays(Stack(chunks), first.kind, first.details)
    by_item = zip(*(node.items for node in nodes), strict=True)
    items = [_concatenate(list(item), counts) for item in by_item]
    return Container(first.kind, items, first.keys, first.names)


def _layout(node: Node) -> object:
    """Nodes can be concatenated if their layouts are equal."""
    if isinstance(node, Values):
        return node.kind
    if isinstance(node, Arrays):
        chunk = node.stack.chunks[0]
        return (node.kind, node.details, chunk.dtype, chunk.shape[1:])
    return (
        (node.kind, len(node.items), node.keys, node.names) if isinstance(node, Container) else ()
    )
