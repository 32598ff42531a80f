import gzip

import numpy as np
import pytest

from feedline_loader.limits import DataLimits
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import Auto, Items
from support.boxes import WRITERS
from support.buckets import gs_server, opened_in, upload_to_gs
from support.file_sources import column, touch
from support.tfrecords import numbered, write_shard, write_shards


@pytest.fixture
def emulator():
    with gs_server() as url:
        yield url


def test_google_storage_gives_what_a_folder_does(emulator, tmp_path):
    data = tmp_path / "data"
    touch(data / "photos", "cat/a b.jpg", "dog/1.jpg")
    (data / "list.txt").write_text("photos/dog/1.jpg 3\nphotos/gone.jpg 4\n")
    write_shards(data / "shards", numbered(4), shards=2)
    for path in data.rglob("*"):
        if path.is_file():
            upload_to_gs(emulator, str(path.relative_to(tmp_path)), path.read_bytes())

    def describe(path, root):
        source = opened_in(Auto(path), [root], tmp_path, cache_bytes=1 << 20)
        rows = source.read(np.arange(source.count), ["image"])
        images = list(map(bytes, rows.columns["image"]))
        labels = column(source, "label")
        return source.listing_digest, source.content_digest, labels, images, rows.errors

    for path in ("photos", "list.txt", "shards"):
        assert describe(path, "gs://bucket/data") == describe(path, data)
    upload_to_gs(emulator, "data/photos/dog/1.jpg", b"new")
    assert describe("photos", "gs://bucket/data")[3] == [b"cat/a b.jpg", b"new"]


def upload_encoded(emulator, key, data):
    upload_to_gs(emulator, key, gzip.compress(data), contentEncoding="gzip")


@pytest.mark.parametrize("always_decompress", [False, True])
def test_gzip_encoded_files_are_decompressed(always_decompress, tmp_path):
    data = tmp_path / "data"
    touch(data, "a.jpg")
    (data / "list.txt").write_text("".join(f"a.jpg {number}\n" for number in range(3)))
    yolo = WRITERS["yolo"](data / "boxes").relative_to(data)
    with gs_server(always_decompress) as emulator:
        for path in filter(lambda path: path.is_file(), data.rglob("*")):
            upload_encoded(emulator, str(path.relative_to(tmp_path)), path.read_bytes())
        # Compression shrinks this file, so its stored size is too small to read it by.
        label = next(path for path in sorted(data.rglob("labels/**/*.txt")) if path.stat().st_size)
        label.write_text((label.read_text().strip() + "\n") * 20)
        upload_encoded(emulator, str(label.relative_to(tmp_path)), label.read_bytes())
        for path in ("list.txt", str(yolo)):
            local, remote = (
                opened_in(Auto(path), [root], tmp_path) for root in (data, "gs://bucket/data")
            )
            for name in ("image", "label"):
                assert column(remote, name) == column(local, name)


def test_unusable_gzip_encoded_objects_are_reported(emulator, tmp_path):
    upload_encoded(emulator, "large.jpg", bytes(5000))
    upload_to_gs(emulator, "plain.jpg", b"not compressed", contentEncoding="gzip")
    spec, limits = Items(["large.jpg", "plain.jpg"]), DataLimits(max_record_bytes=100)
    source = opened_in(spec, ["gs://bucket"], tmp_path, limits=limits)
    errors = source.read(np.arange(2), ["image"]).errors
    assert "has 5,000 bytes" in errors[0]
    assert "not valid gzip" in errors[1]
    upload_encoded(emulator, "a.tfrecord", write_shard(tmp_path / "a", numbered(9)).read_bytes())
    with pytest.raises(SourceError, match="again without `Content-Encoding: gzip`"):
        opened_in(Auto("a.tfrecord"), ["gs://bucket"], tmp_path)
