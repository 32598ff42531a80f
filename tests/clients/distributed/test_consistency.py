from itertools import islice

import msgspec

from feedline import Loader, presets
from feedline._distributed.positions import PassReport
from feedline._distributed.stores import Store


class DictStore(Store):
    def __init__(self):
        super().__init__([0, 1])
        self.values = {}

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values.get(key)


def test_a_pass_is_published_as_finished_with_its_last_batch(photos, server, monkeypatch):
    monkeypatch.setattr("feedline._distributed.consistency.INITIAL_WAIT_SECONDS", 0)
    store = DictStore()

    class ReadsAhead(Loader):
        _read_ahead_steps = 32

        def _find_store(self):
            return store

    recipe = presets.imagenet_train(photos, batch_size=4, size=8)
    with ReadsAhead(recipe, server, rank=0, world_size=2) as loader:
        batches = iter(loader)
        assert len(list(islice(batches, len(loader)))) == 3
        (report,) = (value for key, value in store.values.items() if "/config/" not in key)
        assert msgspec.json.decode(report, type=PassReport).finished == {0}
