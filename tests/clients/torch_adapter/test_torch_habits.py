"""Habits of PyTorch's users."""

import gc
from functools import partial

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from feedline import FeedlineWarning, RecipeError, presets
from feedline.torch import Loader
from support.habits import check_habits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*worker processes")


@pytest.fixture(autouse=True)
def collect_failed_iterators():
    """A DataLoader iterator that raised waits 5 s for each worker when it is collected.

    If that happened on a later loader's socket thread, that loader would stall for as long.
    """
    yield
    gc.collect()


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=4, size=16)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches())


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_any_mix_of_habits_gives_each_sample_once(photos, server):
    check_habits(Loader, photos, server, examples=15)


@pytest.mark.parametrize("is_made_in_worker", [False, True])
def test_a_loader_in_several_workers_is_refused(recipe, server, is_made_in_worker):
    make = partial(Loader, recipe, server, output="ids", rank=0, world_size=1)
    outside = make()
    stream = Stream(lambda: make() if is_made_in_worker else outside)
    with pytest.raises(RecipeError, match=r"every sample would come 2 times.*num_workers=0"):
        list(DataLoader(stream, batch_size=None, num_workers=2))


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_workers_that_shard_a_loader_themselves_must_set_its_epoch(recipe, server):
    def ids(**options):
        def shard():
            rank = get_worker_info().id
            return Loader(recipe, server, output="ids", rank=rank, world_size=2, **options)

        batches = DataLoader(Stream(shard), batch_size=None, num_workers=2)
        return sorted(id for batch in batches for id in batch.tolist())

    assert ids(start_epoch=1) == list(range(24))
    with pytest.raises(FeedlineWarning, match="every epoch may be the same"):
        ids()


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_training_on_the_dataset_view_warns_of_repeated_crops(photos, recipe, server, workers):
    def two_passes(recipe):
        with Loader(recipe, server, output="image") as loader:
            batches = DataLoader(loader.dataset, batch_size=8, num_workers=workers)
            return [len(list(batches)) for _ in range(2)]

    assert two_passes(presets.imagenet_eval(photos, batch_size=4, size=8, resize=8)) == [3, 3]
    with pytest.raises(FeedlineWarning, match="same crops"):
        two_passes(recipe)


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_one_loop_over_the_dataset_view_does_not_warn_of_repeated_crops(recipe, server):
    with Loader(recipe, server, output="ids") as loader:
        assert [int(id) for id in loader.dataset] == list(range(24))
        with pytest.raises(FeedlineWarning, match="same crops"):
            loader.dataset[0]
