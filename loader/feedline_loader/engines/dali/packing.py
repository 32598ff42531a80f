"""Packing a graph's many small inputs into a few.

Each input of a pipeline has its own thread, and feeding it holds the GIL. Unpacking takes more CPU
time than feeding, but runs on DALI's threads, so only the GPU engine packs its inputs.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from nvidia.dali import fn

from feedline_loader.engines.dali.pipelines import Inputs, Nodes

# A plain crop and resize has smaller groups than this, so its graph needs no unpacking.
_MIN_GROUP_SIZE = 4
_SEPARATOR = "+"


def pack_inputs(inputs: Inputs) -> Inputs:
    """Stack the arrays of one type and shape into one input, whose name joins their names."""
    groups: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            groups[value.dtype, value.shape].append(name)
    packed = dict(inputs)
    for names in groups.values():
        if len(names) >= _MIN_GROUP_SIZE:
            stacked = np.stack([packed.pop(name) for name in names], axis=1)
            # element_extract cannot give scalars, so each is packed as an array of one value.
            packed[_SEPARATOR.join(names)] = np.atleast_3d(stacked)
    return packed


def unpack_nodes(nodes: Nodes, inputs: Inputs) -> Nodes:
    """A node for each of `inputs`, from the nodes of `pack_inputs(inputs)`."""
    unpacked = {}
    for joined, node in nodes.items():
        names = joined.split(_SEPARATOR)
        if len(names) == 1:
            unpacked[joined] = node
        else:
            members = fn.element_extract(node, element_map=list(range(len(names))))
            if np.ndim(inputs[names[0]]) == 1:
                members = [fn.squeeze(member, axes=[0]) for member in members]
            unpacked.update(zip(names, members, strict=True))
    return unpacked
