import pytest
import torch
from accelerate import skip_first_batches

from feedline import StateError, presets, sources
from feedline.torch import Loader
from support.batches import fingerprints, labels_only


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
        {"collate_fn": list, "transform": lambda samples: samples[0]["image"] + 1},
        {"output": "image", "sampler": range(20, 0, -1)},
        {"output": "image", "batch_sampler": [[n, n + 3] for n in range(6)]},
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


@pytest.mark.parametrize("sampler", [None, range(7)])
@pytest.mark.parametrize("batch_size", [2, None])
def test_skipping_no_batch_or_all_of_them(photos, server, sampler, batch_size):
    recipe = labels_only(photos, 7, batch_size=batch_size, last_batch="partial")
    with Loader(recipe, server, sampler=sampler) as loader:
        assert len(list(skip_first_batches(loader, 0))) == len(loader)
        assert list(skip_first_batches(loader, len(loader))) == []
        assert (loader.epoch, len(list(loader))) == (2, len(loader))


def test_a_dataloader_over_the_dataset_keeps_its_own_batches(recipe, server):
    with Loader(recipe, server, output="ids") as loader:
        assert loader.batch_sampler is None
        plain = torch.utils.data.DataLoader(loader.dataset, batch_size=3, sampler=range(6))
        expected = list(plain)[1:]
        assert torch.cat(list(skip_first_batches(plain, 1))).equal(torch.cat(expected))
