import numpy as np
import pytest

from feedline_loader.sources.files import index
from feedline_loader.sources.files.index import NameBuffer, build_index

NAMES = ["a.jpg", "", "dir/é.png", "/absolute.jpg"]


@pytest.mark.parametrize("has_extension", [True, False])
def test_names_are_found_by_id(monkeypatch, has_extension):
    assert index.HAS_EXTENSION
    monkeypatch.setattr(index, "HAS_EXTENSION", has_extension)
    buffers = NameBuffer(NAMES, "utf-8"), NameBuffer(NAMES[::-1], "utf-8")
    files = build_index(*buffers, None, None, (), {})
    ids = np.array([3, 0, 0, 1, 2], np.int32)[::-1]
    assert files.names(ids) == files.mask_names(3 - ids) == [NAMES[id].encode() for id in ids]
    assert files.names(ids[:0]) == []
    with pytest.raises(IndexError):
        files.names(np.array([0, len(NAMES)]))
