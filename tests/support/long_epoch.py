"""One long epoch, read slowly while things happen to its servers."""

import time

from feedline import Field, Recipe, sources
from support.batches import ids_of
from support.servers import eventually

_SAMPLES = 3000
_PAUSE_SECONDS = 0.05


def long_recipe(photos):
    """Each label is its sample's id."""
    path = next(photos.glob("*/*.jpg"))
    items = sources.Items([path] * _SAMPLES, range(_SAMPLES))
    return Recipe(items, [Field("label")], batch_size=1, shuffle=True)


class LongEpoch:
    def __init__(self, loader):
        self._loader, self._batches, self._got = loader, iter(loader), []

    def served_by(self, address):
        return self._loader.stats()["batches_by_server"].get(address, 0)

    def take(self, count=1):
        for _ in range(count):
            batch = next(self._batches)
            assert batch["label"].tolist() == batch.ids.tolist()
            self._got += ids_of([batch])

    def until(self, condition):
        return eventually(lambda: self.take() or condition(), 90)

    def until_served_by(self, *addresses):
        before = {address: self.served_by(address) for address in addresses}
        self.until(lambda: all(self.served_by(each) > before[each] for each in addresses))

    def until_unused(self, address):
        """For a second, while it would be given its share if it were known."""

        def is_passed_over():
            before = self.served_by(address)
            for _ in range(20):
                self.take(2)
                time.sleep(_PAUSE_SECONDS)
            return self.served_by(address) == before

        self.until(is_passed_over)

    def finish(self):
        assert sorted(self._got + ids_of(self._batches)) == list(range(_SAMPLES))
