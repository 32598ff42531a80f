"""Turning a column of nested samples into single samples, or into one stacked batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import aligned, stack_rows
from feedline_protocol.errors import BatchError
from feedline_protocol.nested import (
    Arrays,
    Container,
    Fill,
    NestedRow,
    Node,
    fill_container,
    gather,
    rebuild,
)

ToTensor = Callable[[NDArray[Any], dict[str, Any]], Any]
"""Makes a framework's tensor from its numbers and its `Arrays.details`."""

_NUMBERS = (int, float, np.ndarray, np.generic)


def to_samples(
    node: Node, count: int, to_tensor: ToTensor, *, copy: bool = False, fill: Fill = fill_container
) -> list[Any]:
    """The samples as the data set returned them. With `copy`, they share no memory."""

    def leaves(arrays: Arrays) -> Iterable[Any]:
        stacked, details = arrays.stack.joined(), arrays.details
        if arrays.kind == "scalar":
            return stacked
        rows = [stacked[row, ...] for row in range(len(stacked))]
        rows = [row.copy() for row in rows] if copy else rows
        if arrays.kind == "array":
            return rows
        return [(to_tensor if arrays.kind == "tensor" else _to_image)(row, details) for row in rows]

    return rebuild(node, count, leaves, fill)


def stack_samples(column: Sequence[NestedRow], field: str, names: Sequence[str]) -> Any:
    """The structure of one sample, in which numbers are stacked into arrays and text is listed."""

    def stack(node: Node, place: str) -> Any:
        if isinstance(node, Arrays):
            # The rows may be a slice of a group of batches, which can start anywhere.
            return aligned(node.stack.joined())
        if isinstance(node, Container):
            fill = fill_container(node)
            keys = _keys(fill(node.items))
            return fill(
                [stack(n, f"{place}[{k!r}]") for k, n in zip(keys, node.items, strict=True)]
            )
        values = rebuild(node, len(column), lambda arrays: arrays.stack.joined())
        return _stack_values(values, place, names)

    return stack(gather(column), field) if column else []


def map_arrays(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to every array of numbers in nested tuples, lists and dicts."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return function(value)
    if isinstance(value, dict | list | tuple):
        return _like(value, [map_arrays(value[key], function) for key in _keys(value)])
    return value


def _to_image(pixels: NDArray[Any], details: dict[str, Any]) -> Any:
    """A Pillow image, or its pixels if Pillow is not installed."""
    try:
        from PIL import Image
    except ImportError:
        return pixels
    if details["mode"] == "1":
        return Image.fromarray(pixels)
    mode = "I;16" if details["mode"].startswith("I;16") else details["mode"]
    image = Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
    if details.get("palette"):
        image.putpalette(details["palette"])
    return image


def _keys(container: Any) -> Iterable[Any]:
    return container if isinstance(container, dict) else range(len(container))


def _like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        copy = container.copy()
        copy.update(zip(container, items, strict=True))
        return copy
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def _stack_values(values: Sequence[Any], place: str, names: Sequence[str]) -> Any:
    first, descriptions = values[0], list(map(_describe, values))
    if len(set(descriptions)) > 1:
        row = next(row for row, text in enumerate(descriptions) if text != descriptions[0])
        raise BatchError(
            f"{place} cannot be batched: sample {names[row]!r} has {descriptions[row]}, and "
            f"{names[0]!r} has {descriptions[0]}. Give the recipe fields and end that one with "
            "Pad() or Ragged(), or take the samples one by one with a collate_fn or "
            "batch_size=None."
        )
    if isinstance(first, dict | list | tuple):
        columns = {key: [value[key] for value in values] for key in _keys(first)}
        parts = [_stack_values(rows, f"{place}[{key!r}]", names) for key, rows in columns.items()]
        return _like(first, parts)
    if not isinstance(first, _NUMBERS):
        return list(values)
    return stack_rows(list(values)) if np.ndim(first) else np.array(values)


def _describe(value: Any) -> str:
    """Values can be stacked if their descriptions are equal."""
    if isinstance(value, _NUMBERS):
        return f"the shape {getattr(value, 'shape', ())}"
    if isinstance(value, dict):
        return f"the keys {sorted(value, key=repr)}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)} values"
    return f"the type {type(value).__name__}"
