"""The order of Parquet rows, and columns as weights and groups."""

from collections import Counter

import numpy as np
import pytest

from feedline import Field, Loader, Recipe, Sampling, ops
from feedline._sampling.order import Order
from feedline.sources import Mix, Parquet, Split
from feedline_loader.limits import DataLimits
from feedline_loader.sources.parquet import source as parquet_source
from feedline_loader.sources.sampling.info import read_sampling_info
from feedline_loader.sources.sampling.values import ValueReader
from feedline_protocol.errors import SampleError, StateError
from feedline_protocol.messages import DatasetInfo
from support.file_sources import open_local
from support.images import encoded, picture
from support.parquet_files import blob, bytes_in, count_reads, write_blobs, write_table

COUNT, IMAGE_BYTES = 3000, 2000


@pytest.mark.parametrize(
    ("row_group_size", "sampling"),
    [(10, None), (250, None), (20, Sampling(fraction=0.3)), (20, Sampling(weights=[1, 9] * 1500))],
)
def test_by_default_an_epoch_reads_each_row_group_about_once(
    data, monkeypatch, row_group_size, sampling
):
    total = COUNT * IMAGE_BYTES
    monkeypatch.setattr(parquet_source, "_DEFAULT_WINDOW_BYTES", total // 10)
    write_blobs(data / "a.parquet", COUNT, IMAGE_BYTES, row_group_size=row_group_size)
    spec = Parquet("a.parquet")
    source = open_local(spec, data, limits=DataLimits(max_window_bytes=total * 3 // 4))
    found = read_sampling_info(ValueReader(source, spec, source.index.shards.context), sampling)
    recipe = Recipe(spec, [Field("image")], 32, shuffle=True, sampling=sampling)
    order = Order(recipe, found.added_to(DatasetInfo(COUNT, "", "", ())))
    reads = count_reads(monkeypatch)
    for epoch in range(2):
        reads.clear()
        ids = order.ids(epoch, range(order.count))
        for batch in np.array_split(ids, len(ids) // 32):
            images = source.read(batch, ["image"]).columns["image"]
            assert images == [blob(number, IMAGE_BYTES) for number in batch]
        assert 0.5 * total < bytes_in(reads) <= 1.2 * total


def test_any_column_is_a_weight_or_a_group_also_in_a_mix(data, server):
    columns = {
        "image": [blob(n) for n in range(12)],
        "meta": [{"patient": f"p{n // 3}", "weight": float(n < 4)} for n in range(12)],
    }
    path = str(write_table(data / "a.parquet", columns, row_group_size=5))

    def patients(source, **options):
        with Loader(Recipe(source, [Field("meta.patient")], 24, **options), server) as loader:
            return Counter(name for batch in loader for name in batch["meta.patient"])

    weighted = patients(path, shuffle=True, sampling=Sampling(weights="meta.weight", epoch_size=12))
    assert weighted == {"p0": 9, "p1": 3}
    parts = [Parquet(path, split=Split(p, 0.25, group="meta.patient")) for p in ("train", "test")]
    assert [list(patients(part).values()) for part in parts] == [[3, 3, 3], [3]]
    assert patients(Mix(parts)) == patients(path)


def test_a_bad_or_missing_image_is_handled_by_policy(data, server):
    jpeg = encoded(picture(0))
    path = write_table(data / "a.parquet", {"image": [jpeg, b"broken", None, jpeg]})
    recipe = Recipe(path, [Field("image", [ops.Decode()])], 4, on_error="raise")
    with pytest.raises(SampleError, match=r"a\.parquet#[12]"), Loader(recipe, server) as loader:
        list(loader)
    with (
        pytest.warns(UserWarning, match=r"a\.parquet#"),
        Loader(recipe.replace(on_error="skip"), server) as loader,
    ):
        assert [batch.ids.tolist() for batch in loader] == [[0, 3]]


def test_a_state_resumes_within_a_window_and_is_refused_for_other_data(data, server):
    path = write_blobs(data / "a.parquet", 60, row_group_size=5)
    recipe = Recipe(path, [Field("label")], 10, shuffle=True, sampling=Sampling(shuffle_window=20))
    with Loader(recipe, server) as loader:
        seen = next(iter(loader)).ids.tolist()
        state = loader.state_dict()
    with Loader(recipe, server) as loader:
        loader.load_state_dict(state)
        assert sorted(seen + [n for batch in loader for n in batch.ids]) == list(range(60))
    write_blobs(path, 60, first=1, row_group_size=5)
    with Loader(recipe, server) as loader:
        assert loader.num_samples == 60
        with pytest.raises(StateError):
            loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("labels", "shuffle", "window", "warns"),
    [
        (np.arange(2000) // 100, True, 100, True),
        (np.arange(2000) // 100, False, None, False),
        (np.arange(2000) // 100, True, None, False),
        (np.arange(2000) // 1000, True, 1000, False),
        (np.arange(2000) % 500, True, 100, False),
    ],
)
def test_rows_sorted_by_class_get_a_warning_if_a_window_lacks_classes(
    data, server, recwarn, labels, shuffle, window, warns
):
    columns = {"image": [b"image"] * len(labels), "label": labels}
    path = write_table(data / "a.parquet", columns, row_group_size=50)
    recipe = Recipe(
        path, [Field("label")], 10, shuffle=shuffle, sampling=Sampling(shuffle_window=window)
    )
    with Loader(recipe, server) as loader:
        loader.peek()
    assert sum("sorted by class" in str(warning.message) for warning in recwarn) == warns
