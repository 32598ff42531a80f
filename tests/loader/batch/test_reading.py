import time
from collections import defaultdict
from unittest.mock import Mock

import numpy as np
import pytest

from feedline_loader.batch.builder import BatchBuilder
from feedline_loader.batch.reading import AdaptiveReader
from feedline_loader.engines.cpu.engine import TunedEngine
from feedline_loader.limits import DataLimits
from feedline_loader.sources.base import Rows
from feedline_loader.storage import spans
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_protocol import ops
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Items
from support.file_sources import open_local
from support.images import encoded, picture

COUNT = 12


@pytest.mark.parametrize("has_extension", [True, False])
def test_only_the_substitutes_are_read_again(tmp_path, monkeypatch, has_extension):
    monkeypatch.setattr(spans, "HAS_EXTENSION", has_extension)
    monkeypatch.setattr("feedline_loader.batch.reading._SLOW_SECONDS_PER_SAMPLE", np.inf)
    data = tmp_path / "data"
    data.mkdir()
    for id in range(COUNT):
        (data / f"{id}.png").write_bytes(encoded(picture(id, 8, 8), "PNG"))
    (data / "3.png").unlink()  # Found while reading.
    (data / "8.png").write_bytes(b"not an image")  # Found while computing.
    spec = Items(tuple(f"{id}.png" for id in range(COUNT)), tuple(range(COUNT)))
    fields = (Field("image", (ops.Decode(),)), Field("label"))
    recipe = Recipe(source=spec, batch_size=COUNT, fields=fields, on_error="replace")
    source = open_local(spec, data)
    builder = BatchBuilder(recipe, source, TunedEngine(1), DataLimits())
    source.read = Mock(wraps=source.read)

    ids, batch = np.arange(COUNT), None
    pending = builder.start(np.stack([0 * ids, ids, ids], axis=1))
    while batch is None:
        builder.read(pending)
        batch = builder.compute(pending)

    first, *later = (len(call.args[0]) for call in source.read.call_args_list)
    assert (first, set(later)) == (COUNT, {1})
    assert np.flatnonzero(batch.ids != ids).tolist() == [3, 8]
    assert batch.columns["label"].tolist() == batch.ids.tolist()
    for id, image in zip(batch.ids.tolist(), batch.columns["image"], strict=True):
        assert np.array_equal(image, picture(id, 8, 8))


@pytest.mark.parametrize(
    ("run", "part_counts", "is_split"),
    [(map, (), True), (map_concurrently, (), False), (map_concurrently, (32, 32), True)],
    ids=["slow disk", "bucket", "mix of buckets"],
)
def test_a_slow_batch_is_split_unless_it_is_read_all_at_once(run, part_counts, is_split):
    def read(ids, columns):
        list(run(time.sleep, [0.3, 0]))
        return Rows({"id": ids})

    source = Mock(runs_code=False, part_counts=part_counts, read=Mock(wraps=read))
    reader, ids = AdaptiveReader(source, ["id"]), np.arange(64)
    for _ in range(2):
        assert reader.read(ids, None, defaultdict(float)).columns["id"].tolist() == ids.tolist()
    assert (source.read.call_count > 2) == is_split
