import numpy as np
import pytest

from feedline import sources
from support.boxes import LABELS, OBJECTS, WRITERS
from support.buckets import opened_in


@pytest.mark.parametrize("kind", WRITERS)
def test_boxes_are_read_from_a_bucket(bucket, tmp_path, kind):
    url = f"{bucket.url}/{WRITERS[kind](tmp_path / 'data').relative_to(tmp_path)}"
    bucket.copy(tmp_path / "data", "data")
    spec = sources.BoxTable(url) if kind == "table" else sources.Auto(url)
    source = opened_in(spec, [f"{bucket.url}/data"], tmp_path / "cache")
    rows = source.read(np.arange(source.count), ["image", "label"])
    labels = [[LABELS[id] for id, *_ in objects] for objects in OBJECTS]
    assert (rows.errors, [row.tolist() for row in rows.columns["label"]]) == ({}, labels)
    assert source.is_current()
