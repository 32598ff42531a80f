"""Samples with a structure, such as `(image, {"boxes": boxes})`, in a form that needs no pickle.

`take_apart` turns samples into one tree, whose leaves hold a value for each sample. `pack` and
`unpack` move the tree between processes, and `rebuild` gives the samples back.
"""

from feedline_protocol.nested.packing import pack, unpack
from feedline_protocol.nested.rebuilding import Fill, classes_named, fill_container, rebuild
from feedline_protocol.nested.taking_apart import as_array, is_pillow_image, take_apart
from feedline_protocol.nested.tree import (
    NESTED_DTYPE,
    WHOLE_SAMPLE,
    Arrays,
    Container,
    NestedRow,
    Node,
    gather,
    is_nested,
    rows_of,
)

__all__ = [
    "NESTED_DTYPE",
    "WHOLE_SAMPLE",
    "Arrays",
    "Container",
    "Fill",
    "NestedRow",
    "Node",
    "as_array",
    "classes_named",
    "fill_container",
    "gather",
    "is_nested",
    "is_pillow_image",
    "pack",
    "rebuild",
    "rows_of",
    "take_apart",
    "unpack",
]
