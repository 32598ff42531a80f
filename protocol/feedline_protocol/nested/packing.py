"""A tree as a msgpack structure and one buffer that holds all its arrays."""

import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import ALIGNMENT, aligned_copy
from feedline_protocol.nested.tree import Node, Stack

Memory = NDArray[np.uint8]

# Smaller arrays are copied out of the buffer. Otherwise a script that keeps every batch's labels
# would keep the images too.
_MIN_SHARED_BYTES = 64 << 10


def pack(node: Node, allocate: Callable[[int], Memory]) -> tuple[bytes, Memory]:
    """The structure, and the buffer. `allocate` is called once, with the buffer's size."""
    stacks: list[tuple[Stack, tuple[int, ...], int, int]] = []
    size = 0

    def place(stack: Stack) -> Any:
        nonlocal size
        first = stack.chunks[0]
        shape = (sum(map(len, stack.chunks)), *first.shape[1:])
        start, stop = size, size + math.prod(shape) * first.itemsize
        stacks.append((stack, shape, start, stop))
        size = stop + -stop % ALIGNMENT
        return (first.dtype.str, shape, start)

    structure = msgspec.msgpack.encode(node, enc_hook=place)
    memory = allocate(size)
    for stack, shape, start, stop in stacks:
        target = memory[start:stop].view(stack.chunks[0].dtype).reshape(shape)
        np.concatenate(stack.chunks, out=target)
        # The alignment padding must not leak what the memory held before.
        memory[stop : stop + -stop % ALIGNMENT] = 0
    return structure, memory


def unpack(structure: bytes, memory: Memory) -> Node:
    """Large arrays are views of `memory`. Raises ValueError if the structure is malformed."""

    def view(_: type, place: Any) -> Stack:
        dtype, shape, start = place
        array = np.frombuffer(memory, dtype, math.prod(shape), start).reshape(shape)
        return Stack([array if array.nbytes >= _MIN_SHARED_BYTES else aligned_copy(array)])

    try:
        node: Node = msgspec.msgpack.decode(structure, type=Node, dec_hook=view)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"a nested column is malformed: {error}") from None
    return node
