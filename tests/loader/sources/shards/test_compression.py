import bz2
import gzip
import lzma
import zlib

import pytest

from feedline_loader.sources.shards.compression import BrokenStreamError, unpack, unpack_head

CONTENT = b"".join(b"%d " % number for number in range(5000))

pytestmark = pytest.mark.parametrize("codec", [gzip, zlib, bz2, lzma], ids=lambda c: c.__name__)


def pieces(path, data):
    path.write_bytes(data)
    with path.open("rb") as file:
        return [piece for piece, _ in unpack(file.fileno())]


def test_joined_and_padded_streams_are_one_content(tmp_path, codec):
    data = 2 * codec.compress(CONTENT) + bytes(100)
    assert b"".join(pieces(tmp_path / "a", data)) == 2 * CONTENT
    assert unpack_head(data, 10) == CONTENT[:10]
    assert unpack_head(CONTENT, 10) is None


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: data[:200] + bytes(20) + data[220:]]
)
def test_a_truncated_or_corrupt_stream_is_reported(tmp_path, codec, damage):
    with pytest.raises(BrokenStreamError):
        pieces(tmp_path / "a", damage(codec.compress(CONTENT)))
