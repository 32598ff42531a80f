import pandas as pd
import pytest

from feedline import Field, Loader, Recipe, Sampling, sources
from feedline_protocol.errors import AccessError
from support.buckets import opened_in
from support.file_sources import column
from support.parquet_files import blob, write_blobs
from support.servers import Server

FILES, PER_FILE, IMAGE_BYTES = 4, 500, 10_000


@pytest.mark.slow
def test_an_epoch_reads_each_row_group_of_a_distant_bucket_about_once(bucket, relay, tmp_path):
    count = FILES * PER_FILE
    for number in range(FILES):
        path = tmp_path / f"data/{number}.parquet"
        write_blobs(path, PER_FILE, IMAGE_BYTES, number * PER_FILE, row_group_size=50)
    bucket.copy(tmp_path / "data", "data")
    options = {"batch_size": 16, "shuffle": True, "sampling": Sampling(shuffle_window=200)}
    recipe = Recipe("data", [Field("image"), Field("label")], **options)
    flags = "--cache-dir", tmp_path / "cache", "--window-memory", count * IMAGE_BYTES // 2
    relay.delay = 0.02
    with Server(bucket.url, *flags) as server, Loader(recipe, server.address) as loader:
        assert loader.num_samples == count
        relay.body_sizes.clear()
        seen = []
        for batch in loader:
            assert batch["image"] == [blob(number, IMAGE_BYTES) for number in batch.ids]
            assert batch["label"].tolist() == (batch.ids % 3).tolist()
            seen += batch.ids.tolist()
        assert sorted(seen) == list(range(count))
        assert 0.5 <= sum(relay.body_sizes) / (count * IMAGE_BYTES) <= 1.2
        assert len(relay.body_sizes) < count / 25


def test_a_table_in_a_bucket_names_objects_beneath_the_roots(bucket, tmp_path):
    for key in ("data/a.jpg", "secret.jpg"):
        bucket.put(key)
    for name, path in {"good": "a.jpg", "bad": f"{bucket.url}/secret.jpg"}.items():
        bucket.put(f"data/{name}.parquet", pd.DataFrame({"file": [path]}).to_parquet())

    def images(name):
        return column(opened_in(sources.Auto(name), [f"{bucket.url}/data"], tmp_path), "image")

    assert images("good.parquet") == [b"data/a.jpg"]
    with pytest.raises(AccessError):
        images("bad.parquet")
