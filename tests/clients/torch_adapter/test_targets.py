import os
import pickle
from collections import Counter

import pytest
import torch
from torchvision.datasets import ImageFolder

from feedline import FeedlineWarning, Field, Recipe, Sampling, presets, sources
from feedline.torch import Loader
from support.tfrecords import write_shard, write_shards


def dataset_of(source, server, field="label", **options):
    return Loader(Recipe(source, [Field(field)], 4, **options), server).dataset


def test_targets_and_samples_are_torchvisions(photos, server, monkeypatch):
    monkeypatch.chdir("/")
    for folder in (str(photos), os.path.relpath(photos)):
        loader = Loader(presets.imagenet_train(folder, batch_size=4), server)
        expected = ImageFolder(folder)
        assert loader.dataset.targets == expected.targets
        assert loader.dataset.samples == loader.dataset.imgs == expected.samples
    assert loader.dataset.targets is loader.dataset.targets
    assert pickle.loads(pickle.dumps(loader)).dataset.targets == expected.targets


def test_targets_drive_a_weighted_sampler_over_a_split(tmp_path, server):
    write_shards(tmp_path, [{"label": [int(n % 10 == 0)]} for n in range(3000)])
    source = sources.TFRecord(tmp_path, split=sources.Split("train", 0.5, stratify=True))
    recipe = Recipe(source, [Field("label")], 100)
    dataset = Loader(recipe, server).dataset
    assert Counter(dataset.targets) == {0: 1350, 1: 150}
    batches = list(Loader(recipe, server))
    pairs = [zip(batch.names, batch["label"].tolist(), strict=True) for batch in batches]
    assert dataset.samples == [pair for batch in pairs for pair in batch]
    sampler = torch.utils.data.WeightedRandomSampler(dataset.targets, 200)
    assert all(batch["label"].all() for batch in Loader(recipe, server, sampler=sampler))


def test_a_mix_lists_paths_and_names_under_its_own_labels(photos, tmp_path, server):
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [0]}, {"label": [1]}])
    image = min(photos.glob("class1/*"))
    (tmp_path / "list.csv").write_text(f"{image.name},class1\n")
    listed = sources.ListFile(tmp_path / "list.csv", root=image.parent)
    mixed = sources.Mix([listed, sources.TFRecord(path, classes=["z", "a"])])
    dataset = dataset_of(mixed, server, sampling=Sampling(ids=[0, 1]))
    assert dataset.samples == [(str(image), 1), ("1:a.tfrecord#0", 2)]


@pytest.mark.parametrize("labels", [[0.5, 1.5], [[0, 1, 1], [1, 0, 0]], [[3], [1, 2]]])
def test_targets_need_not_be_classes(photos, server, labels):
    paths = sorted(photos.glob("*/*.jpg"))[:2]
    assert dataset_of(sources.Items(paths, labels), server).targets == labels


def test_missing_labels(photos, tmp_path, server):
    assert not hasattr(dataset_of(photos / "class0", server, "path"), "targets")
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [4]}, {"other": [1]}])
    with pytest.warns(FeedlineWarning, match="1 sample.* -1"):
        assert dataset_of(path, server).targets == [4, -1]
