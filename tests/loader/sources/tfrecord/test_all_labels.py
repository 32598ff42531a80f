import errno

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.sampling.values import LABEL, ValueReader
from feedline_loader.storage.roots import Roots
from feedline_protocol.messages import NO_LABEL
from feedline_protocol.sources import TFRecord
from support.tfrecords import numbered, write_shard


def test_labels_that_could_not_be_read_once_are_not_lost(tmp_path, data, open_source, monkeypatch):
    write_shard(data / "a.tfrecord", numbered(3))
    source = open_source()
    source.require("label")
    context = SourceContext(roots=Roots([data]), base=data, cache_dir=tmp_path / "cache")

    def labels():
        return ValueReader(source, TFRecord(data), context).read("label", LABEL, "").tolist()

    def failing_disk(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("feedline_loader.storage.spans.HAS_EXTENSION", False)
        patch.setattr("os.preadv", failing_disk)
        assert labels() == [NO_LABEL] * 3
    assert labels() == [0, 1, 2]
