import runpy
import sys

import pytest
import torch
from torch.utils import data

from feedline import Field, ops, presets
from feedline.torch import Loader
from support.batches import labels_only
from support.records import Records
from support.shared import REPOSITORY
from support.tfrecords import write_shard


def test_pytorchs_own_samplers_give_what_they_give_a_dataloader(photos, server):
    def sampler():
        return data.DistributedSampler(range(21), num_replicas=2, rank=1)

    recipe, theirs = labels_only(photos, 21, batch_size=4), sampler()
    reference = data.DataLoader(range(21), 4, sampler=theirs)
    options = {"output": "label", "rank": 1, "world_size": 2}
    with (
        Loader(recipe, server, sampler=sampler(), **options) as by_id,
        Loader(
            recipe, server, batch_sampler=data.BatchSampler(sampler(), 4, False), **options
        ) as by_list,
    ):
        assert len(by_id) == len(by_list) == len(reference)
        for epoch in range(3):
            theirs.set_epoch(epoch)
            for batches in zip(by_id, by_list, reference, strict=True):
                assert batches[0].tolist() == batches[1].tolist() == batches[2].tolist()


@pytest.mark.parametrize("output", [None, ("image", "label")])
def test_default_collate_makes_the_usual_batch(photos, any_server, output):
    recipe = presets.imagenet_eval(photos, batch_size=10, size=16, resize=16)
    with (
        Loader(recipe, any_server, output=output, collate_fn=data.default_collate) as collated,
        Loader(recipe, any_server, output=output) as usual,
    ):
        torch.testing.assert_close(list(collated), list(usual), rtol=0, atol=0)
        if output is None:
            assert "(10, 3, 16, 16)" in repr(next(iter(collated)))


def test_padded_ragged_and_single_values_are_tensors(tmp_path, any_server):
    fields = Field("padded", [ops.Pad(-1)], "x"), Field("x", [ops.Ragged()]), Field("label")
    recipe = Records(tmp_path)([{"x": [1, 2], "label": [7]}, {"x": [], "label": [8]}], *fields)
    with Loader(recipe, any_server) as loader:
        (batch,) = loader
    expected = {"padded": [[1, 2], [-1, -1]], "padded_length": [2, 0], "label": [7, 8]}
    assert all(torch.equal(batch[name], torch.tensor(rows)) for name, rows in expected.items())
    assert [(row.dtype, row.tolist()) for row in batch["x"]] == [
        (torch.int64, [1, 2]),
        (torch.int64, []),
    ]
    assert "x: torch.int64, ragged [(2,), (0,)]" in repr(batch)
    with Loader(recipe.replace(batch_size=None), any_server, output=("x", "label")) as loader:
        (tokens, label), _ = loader
    torch.testing.assert_close((tokens, label), (torch.tensor([1, 2]), torch.tensor(7)))


def test_the_example_saves_padding_with_buckets(tmp_path, server, monkeypatch, capsys):
    shard = write_shard(tmp_path / "a.tfrecord", [{"tokens": [1] * size} for size in [2, 6] * 4])
    monkeypatch.setattr(sys, "argv", ["", str(shard), "--server", server])
    runpy.run_path(str(REPOSITORY / "examples" / "custom_batching.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "in file order: 33% padding",
        "in 2 buckets: 0% padding",
        "packed: 16 tokens, starting at [0, 2, 8, 10]",
    ]
