"""How many requests and bytes an epoch of shards in a bucket takes."""

import numpy as np
import pytest

from feedline import Field, Loader, Recipe, Sampling, sources
from feedline_loader.limits import DataLimits
from support.buckets import opened_in
from support.servers import Server
from support.tars import numbered, tar_bytes
from support.tfrecords import write_shard

SHARDS, PER_SHARD, IMAGE_BYTES = 8, 300, 4000


@pytest.mark.slow
def test_an_epoch_in_windows_reads_each_shard_about_once(bucket, relay, tmp_path):
    stored = {"tar": 0, "tfrecord": 0}
    for shard in range(SHARDS):
        members = numbered(PER_SHARD, shard * PER_SHARD, IMAGE_BYTES)
        examples = [{"image": image} for name, image in members.items() if name.endswith("jpg")]
        records = write_shard(tmp_path / "shard", examples).read_bytes()
        for kind, content in {"tar": tar_bytes(members), "tfrecord": records}.items():
            bucket.put(f"{kind}/{shard}.{kind}", content)
            stored[kind] += len(content)
    specs = {"tar": f"tar/{{0..{SHARDS - 1}}}.tar", "tfrecord": sources.Mix(["tfrecord"])}
    options = {"batch_size": 16, "shuffle": True, "sampling": Sampling(shuffle_window=200)}
    with Server(bucket.url, "--cache-dir", tmp_path / "cache") as server:
        for kind, spec in specs.items():
            with Loader(Recipe(spec, [Field("image")], **options), server.address) as loader:
                assert loader.num_classes in (None, SHARDS * PER_SHARD)
                relay.reset()
                seen = [
                    (number, int(image))
                    for batch in loader
                    for number, image in zip(batch.ids.tolist(), batch["image"], strict=True)
                ]
                assert sorted(seen) == [(number, number) for number in range(SHARDS * PER_SHARD)]
                assert 0.95 * stored[kind] <= sum(relay.body_sizes) <= 1.2 * stored[kind]
                assert len(relay.seen) < len(seen) / 10


@pytest.fixture
def shard(bucket):
    bucket.put("a.tar", tar_bytes(numbered(6)))
    return sources.Auto(f"{bucket.url}/a.tar")


def test_the_members_of_a_sample_take_one_request(bucket, shard, relay, tmp_path):
    source = opened_in(shard, [bucket.url], tmp_path)
    relay.reset()
    rows = source.read(np.array([4, 1]), ["image", "txt", "label"])
    assert (rows.columns["image"], rows.columns["txt"]) == (
        [b"4", b"1"],
        ["caption 4", "caption 1"],
    )
    assert relay.statuses() == [206, 206]


def test_a_window_that_does_not_fit_is_read_by_sample(bucket, shard, relay, tmp_path):
    warnings, limits = [], DataLimits(max_window_bytes=1000)
    source = opened_in(shard, [bucket.url], tmp_path, limits=limits, warn=warnings.append)
    relay.reset()
    assert source.with_window(2).read(np.array([4, 1]), ["image"]).columns["image"] == [b"4", b"1"]
    assert sum(relay.body_sizes) == 2
    assert "--window-memory is 1,000" in warnings[0]
