"""Recipes over a release folder's data. Together they use every preset, source and op.

Add recipes for new features, and change none: earlier releases have stored them by name.
"""

import numpy as np

from feedline import Field, Loader, Recipe, Sampling, ops, presets, sources

PHOTOS, MASKS, LIST = "data/photos", "data/masks", "data/list.csv"
RECORDS, CAPTIONS = "data/records.tfrecord", "data/captions.tfrecord"
SMALL = {"batch_size": 4, "size": 12}


def image(name, *steps):
    return Field(name, [ops.Decode(), *steps], column="image")


def mixed(op):
    fields = [image("image", ops.Resize((8, 8)), ops.Normalize(), op)]
    return Recipe(sources.Folder(PHOTOS), [*fields, Field("label", [ops.SoftLabels()])], 4, True)


PRESETS = {
    "cifar_train": presets.cifar_train(PHOTOS, **SMALL),
    "convmixer": presets.convmixer(PHOTOS, **SMALL),
    "detection": presets.detection(RECORDS, **SMALL),
    "imagenet_eval": presets.imagenet_eval(PHOTOS, resize=16, **SMALL),
    "imagenet_train": presets.imagenet_train(PHOTOS, seed=7, **SMALL),
    "inception": presets.inception(LIST, batch_size=4, height=12, width=10),
    "segmentation": presets.segmentation(PHOTOS, masks=MASKS, **SMALL),
    "simclr": presets.simclr(PHOTOS, **SMALL),
    "stackgan": presets.stackgan(CAPTIONS, noise_dim=3, **SMALL),
}
RECIPES = PRESETS | {
    "mixup": mixed(ops.MixUp(0.4)),
    "cutmix": mixed(ops.CutMix(0.8)),
    "mixup_or_cutmix": mixed(ops.MixUpOrCutMix(0.4, 0.8, 0.3)),
    "augmentations": Recipe(
        sources.ListFile(LIST, delimiter=",", header=True, label_column="label"),
        [
            image(name, ops.Letterbox(12, fill=9), op)
            for name, op in {
                "affine": ops.RandomAffine(10, (0.1, 0.2), (0.9, 1.1), 5, 0, "bilinear"),
                "erased": ops.RandomErasing(0.9, value=7),
                "flipped": ops.RandomVerticalFlip(0.6),
                "rand_augment": ops.RandAugment(interpolation="bilinear"),
                "rotated": ops.RandomRotation((-20, 30), "bilinear"),
                "solarized": ops.RandomSolarize(128, 0.7),
                "trivial_augment": ops.TrivialAugmentWide(interpolation="bilinear"),
            }.items()
        ],
        batch_size=4,
        seed=3,
    ),
    "values": Recipe(
        sources.TFRecord(RECORDS, image_key="image/encoded", split=sources.Split("train", 0.25, 5)),
        [
            Field("padded", [ops.Offset(-1), ops.Pad(-1)], column="tokens"),
            Field("ragged", [ops.Cast("int16"), ops.Ragged()], column="tokens"),
            Field("title", [ops.Text()]),
        ],
        batch_size=4,
        last_batch="pad",
        on_error="skip",
        error_budget=3,
    ),
    "labels": Recipe(sources.Folder(PHOTOS), [Field("label")], 2, shuffle=True, seed=11),
    "mixed_sources": Recipe(
        sources.Mix(
            [
                sources.Folder(PHOTOS, classes=["dog", "cat"]),
                sources.Items(["cat/00.jpg", "dog/07.png"], [1, 0], root=PHOTOS),
            ],
            weights=[2, 1],
        ),
        [Field("label"), Field("source")],
        batch_size=4,
        shuffle=True,
        sampling=Sampling(repeats=2, epoch_size=16),
    ),
}


def first_batch(recipe, server):
    """The first batch of epoch 1 as arrays, with one for each row of a ragged field."""
    with Loader(recipe, server, start_epoch=1) as loader:
        batch = next(iter(loader))
    arrays = {}
    for name, value in {**batch, ".ids": batch.ids, ".names": batch.names}.items():
        if isinstance(value, list):
            arrays |= {f"{name}[{row}]": np.array(each) for row, each in enumerate(value)}
        else:
            arrays[name] = np.array(value)
    return arrays


def describe_loader(loader):
    """A loader's position, and the batches of its next two loops."""
    state = loader.state_dict()
    position = [loader.epoch, loader.steps, state["epoch"], state["used"]]
    batches = [*loader, *loader]
    return {
        "position": position,
        "ids": [batch.ids.tolist() for batch in batches],
        "fields": {name: f"{each.dtype} {tuple(each.shape)}" for name, each in batches[0].items()},
    }
