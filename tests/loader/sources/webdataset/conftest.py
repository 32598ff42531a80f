import pytest

from feedline import sources
from support.file_sources import open_local
from support.tars import tar_bytes


@pytest.fixture
def open_shard(data):
    """Writes one shard with the given members, and opens it. Keywords go to the source."""

    def open_shard(members, **options):
        (data / "a.tar").write_bytes(tar_bytes(members))
        return open_local(sources.WebDataset("a.tar", **options), data)

    return open_shard
