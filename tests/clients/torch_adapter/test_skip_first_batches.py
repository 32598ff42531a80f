import pytest
import torch
from accelerate import skip_first_batches

from feedline import RecipeError, StateError, presets, sources
from feedline.torch import Loader
from support.batches import fingerprints


@pytest.fixture
def recipe(photos):
    source = sources.Folder(photos, split=sources.Split("train", 0.1))
    return presets.imagenet_train(source, batch_size=2, size=16, mixup=0.5, last_batch="partial")


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rest_of_the_epoch_and_the_next_are_unchanged(recipe, server, rank):
    options = {"rank": rank, "world_size": 2, "start_epoch": 3}
    with Loader(recipe, server, **options) as whole, Loader(recipe, server, **options) as loader:
        expected = list(whole)[2:]
        skipping = skip_first_batches(loader, 2)
        assert len(skipping) == len(expected)
        assert fingerprints(skipping) == fingerprints(expected)
        assert loader.stats()["batches"] == len(expected)
        assert loader.state_dict() == whole.state_dict()
        assert fingerprints(loader) == fingerprints(whole)


@pytest.mark.parametrize(
    "options",
    [
        {"output": ("image", "ids"), "transform": lambda batch: batch[0] + 1},
        {"collate_fn": lambda samples: torch.stack([each["image"] for each in samples])},
    ],
)
def test_the_loaders_options_apply(recipe, server, options):
    with Loader(recipe, server, **options) as whole, Loader(recipe, server, **options) as loader:
        assert torch.cat(list(skip_first_batches(loader, 4))).equal(torch.cat(list(whole)[4:]))
        assert loader.epoch == 1


def test_a_loaded_state_is_not_skipped_twice(recipe, server):
    with Loader(recipe, server) as loader:
        expected = list(loader)
        state = loader.state_dict(steps=3)
        loader.load_state_dict(state)
        assert fingerprints(skip_first_batches(loader, 3)) == fingerprints(expected[3:])
        loader.load_state_dict(state)
        with pytest.raises(StateError, match=r"after 6 samples.*hold 8"):
            list(skip_first_batches(loader, 4))


def test_a_transform_is_never_left_out(recipe, server):
    loader = Loader(recipe, server, collate_fn=list, transform=len)
    with loader, pytest.raises(RecipeError, match="load_state_dict"):
        list(skip_first_batches(loader, 1))


def test_the_batch_sampler_lists_indices_into_the_dataset(recipe, server):
    with Loader(recipe, server) as loader:
        listed = [[loader.dataset[i].ids for i in batch] for batch in loader.batch_sampler]
        assert listed == [batch.ids.tolist() for batch in loader]
