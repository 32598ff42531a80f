"""The private DALI operators that the graph relies on. A failure here means that DALI changed."""

import numpy as np

from feedline_loader.engines.dali.graph import merge_batches, split_batch
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool


def test_dali_still_has_the_private_split_and_merge_operators():
    def define(nodes):
        chosen, others = split_batch(nodes["values"], nodes["predicate"])
        return [merge_batches(chosen * 10, others * -1, nodes["predicate"])]

    inputs = {
        "values": np.array([[1], [2], [3], [4]], np.int32),
        "predicate": np.array([False, True, True, False]),
    }
    (merged,) = PipelinePool(DeviceConfig(1)).run(define, inputs)
    assert np.concatenate(merged).tolist() == [-1, 20, 30, -4]
