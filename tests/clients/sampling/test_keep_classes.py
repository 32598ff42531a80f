import shutil
from collections import Counter

import numpy as np
import pytest

from feedline import (
    Field,
    Loader,
    Recipe,
    RecipeError,
    Sampling,
    SourceError,
    StateError,
    ops,
    presets,
    sources,
)
from support.batches import fingerprints, ids_of
from support.boxes import coco_content, write_coco
from support.tfrecords import write_shard, write_shards


def recipe_of(source, **options):
    return Recipe(source, [Field("label")], 100, **options)


def labelled_names(loader):
    return [pair for batch in loader for pair in zip(batch.names, batch["label"], strict=True)]


def test_kept_classes_are_like_a_folder_that_has_no_others(photos, tmp_path, server):
    for name in ("class0", "class2"):
        shutil.copytree(photos / name, tmp_path / name)
    split, order = sources.Split("train", 0.25, stratify=True), ["class2", "class0"]
    kept, copied = (
        Loader(presets.imagenet_train(source, batch_size=4, size=16), server)
        for source in (
            sources.Auto(photos, keep_classes=order, split=split),
            sources.Folder(tmp_path, classes=order, split=split),
        )
    )
    assert (kept.classes, kept.num_classes, kept.num_samples) == (order, 2, 12)
    assert fingerprints(kept) == fingerprints(copied)
    assert labelled_names(kept) == labelled_names(copied)


def test_shards_keep_labels_by_number_and_their_other_columns(tmp_path, server):
    write_shards(tmp_path, [{"label": [n // 10], "number": [n]} for n in range(60)], shards=6)
    fields = [Field("label"), Field("number"), Field("soft", [ops.SoftLabels()], "label")]
    source = sources.TFRecord(tmp_path, keep_classes=np.array([4, 1]))
    (batch,) = Loader(Recipe(source, fields, 100), server)
    assert batch["number"].tolist() == [*range(10, 20), *range(40, 50)]
    assert batch["label"].tolist() == [1] * 10 + [0] * 10
    assert batch["soft"].shape == (20, 2)
    sampling = Sampling("number", shuffle_window=8, epoch_size=590)
    drawn = ids_of(Loader(recipe_of(source, shuffle=True, sampling=sampling), server))
    assert Counter(drawn) == dict(enumerate(batch["number"].tolist()))


def test_a_mix_or_one_of_its_sources_keeps_classes(photos, tmp_path, server):
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [n]} for n in (0, 1, 2, 1)])
    shard = sources.TFRecord(path, classes=["other", "class2", "class1"])
    whole = Loader(
        recipe_of(sources.Mix([photos, shard], keep_classes={"class2", "class1"})), server
    )
    assert whole.classes == ["class1", "class2"]
    assert [label for _, label in labelled_names(whole)] == [0] * 8 + [1] * 8 + [1, 0, 1]
    mixed = sources.Mix(
        [sources.Folder(photos, keep_classes=["class2"]), shard], classes=shard.classes
    )
    labels = [label for _, label in labelled_names(Loader(recipe_of(mixed), server))]
    assert labels == [1] * 8 + [0, 1, 2, 1]
    balanced = recipe_of(mixed, shuffle=True, sampling=Sampling("balanced"))
    drawn = Counter(label for _, label in labelled_names(Loader(balanced, server)))
    assert drawn == {0: 4, 1: 4, 2: 4}


@pytest.mark.parametrize(
    "sampling", [None, Sampling(shuffle_window=4), Sampling("balanced", shuffle_window=4)]
)
def test_a_mix_may_keep_nothing_of_a_source(photos, tmp_path, server, sampling):
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [0]}] * 4)
    splits = None, sources.Split("train", 0.5), sources.Split("train", 0.5, stratify=True)
    first, *others = (sources.TFRecord(path, classes=["other"], split=split) for split in splits)
    mix = sources.Mix([first, photos, *others], keep_classes=["class2"])
    recipe = Recipe(mix, [Field("label"), Field("source")], 100, shuffle=True, sampling=sampling)
    (batch,) = Loader(recipe, server)
    assert sorted(batch.ids) == list(range(8))
    assert (batch["label"].tolist(), batch["source"].tolist()) == ([0] * 8, [1] * 8)


def test_a_detected_source_of_boxes_keeps_the_boxes_of_a_class(tmp_path, server):
    path, fields = write_coco(tmp_path, coco_content()), [Field("label", [ops.Ragged()])]
    detected, named = (
        [row.tolist() for row in Loader(Recipe(source, fields, 100), server).peek()["label"]]
        for source in (
            sources.Auto(path, keep_classes=["no"]),
            sources.COCO(path, keep_classes=["no"]),
        )
    )
    assert detected == named == [[0], [0]]


def test_whole_samples_are_refused_because_they_would_keep_their_old_labels():
    pets = sources.Dataset("pets:make", keep_classes=[2, 1])
    mixes = sources.Mix([pets]), sources.Mix([sources.Dataset("pets:make")], keep_classes=[1])
    for source in (pets, *mixes):
        with pytest.raises(RecipeError, match="Give the recipe fields"):
            Recipe(source, batch_size=4)


def test_a_state_of_other_classes_is_refused(photos, server):
    first, second = (
        Loader(recipe_of(sources.Folder(photos, keep_classes=[label])), server) for label in (0, 1)
    )
    with pytest.raises(StateError, match="names, order or labels"):
        second.load_state_dict(first.state_dict())


def test_classes_that_cannot_be_kept_are_refused(photos, tmp_path, server):
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [0]}, {"label": [1]}])
    image = next(photos.glob("*/*.jpg"))
    for source, message in [
        (sources.Folder(photos, keep_classes=["clas1"]), "Did you mean 'class1'"),
        (sources.Folder(photos, keep_classes=[3]), "from 0 to 2"),
        (sources.Folder(photos, keep_classes=[0, "class0"]), "twice"),
        (sources.Folder(photos / "class0", keep_classes=[0]), "needs the column 'label'"),
        (sources.TFRecord(path, keep_classes=["cat"]), "have no names"),
        (sources.TFRecord(path, keep_classes=[0, 5]), "no sample has that label"),
        (sources.TFRecord(path, classes=["1", "2"], keep_classes=[1]), "as strings"),
        (sources.Mix([photos, path], [1, 1], keep_classes=["class2"]), "no sample of source 1"),
        (sources.Items([image], [[0, 1, 1]], keep_classes=[1]), "one whole number"),
    ]:
        with pytest.raises((SourceError, RecipeError), match=message):
            len(Loader(recipe_of(source, shuffle=True), server))
    with pytest.raises(RecipeError, match="at least one class"):
        sources.Folder(photos, keep_classes=[])
    with pytest.raises(SourceError, match="'class2' is not in classes="):
        len(Loader(recipe_of(sources.Folder(photos, classes=["class0", "class1"])), server))
