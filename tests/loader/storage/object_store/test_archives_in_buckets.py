import io
import os
import tarfile
import zipfile

import numpy as np
import pytest

from feedline import sources
from feedline_protocol.errors import AccessError
from support.buckets import opened_in
from support.file_sources import column

FILES = {f"set/train/{name}/{n:02}.jpg": os.urandom(9000) for name in "ab" for n in range(20)}


def test_a_zip_is_indexed_from_its_directory_and_read_by_ranges(bucket, relay, tmp_path):
    with zipfile.ZipFile(stored := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in FILES.items():
            archive.writestr(name, content)
    bucket.put("data/a.zip", stored.getvalue())
    source = opened_in(sources.Auto(f"{bucket.url}/data/a.zip/train"), [bucket.url], tmp_path)
    downloads = [
        status for request, status in relay.seen if request.startswith("GET") and "?" not in request
    ]
    assert set(downloads) == {206}
    assert len(downloads) < len(FILES) // 3
    assert column(source, "image") == list(FILES.values())
    assert source.classes == ("a", "b")
    with pytest.raises(AccessError):
        opened_in(sources.Folder(f"{bucket.url}/data/a.zip"), [f"{bucket.url}/other"], tmp_path)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.xz"])
def test_a_tar(bucket, tmp_path, name):
    with tarfile.open(fileobj=(stored := io.BytesIO()), mode=f"w:{name[6:]}") as archive:
        for path, content in FILES.items():
            info = tarfile.TarInfo(path)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    bucket.put(name, stored.getvalue())
    source = opened_in(sources.Auto(name), [bucket.url], tmp_path)
    assert column(source, "image") == list(FILES.values())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays(bucket, tmp_path, save):
    images = np.random.default_rng(0).integers(0, 256, (5, 8, 8), np.uint8)
    save(stored := io.BytesIO(), x=images, y=np.arange(5))
    bucket.put("a.npz", stored.getvalue())
    source = opened_in(sources.Auto("a.npz"), [bucket.url], tmp_path)
    rows = source.read(np.array([3, 1]), ["image", "label"])
    assert np.array_equal(rows.columns["image"], images[[3, 1]])
    assert rows.columns["label"].tolist() == [3, 1]
