"""Looking at what loaders deliver."""

import hashlib

import numpy as np

from feedline import Field, Recipe, sources

MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
STD = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]


def levels(normalized):
    """ImageNet-normalized CHW values, back on the scale of 0 to 255."""
    return (np.asarray(normalized, np.float32) * STD + MEAN) * 255


def fingerprints(batches, field="image"):
    """For each real row, in order: its id and a digest of its bytes."""
    return [
        (int(id), hashlib.sha1(np.asarray(row).tobytes()).hexdigest())
        for batch in batches
        for id, row, real in zip(batch.ids, batch[field], batch.mask, strict=True)
        if real
    ]


def ids_of(batches):
    return [id for batch in batches for id in batch.ids[batch.mask].tolist()]


def labels_only(photos, count, **options):
    """A recipe over `count` samples that decodes nothing. Each label is its sample's id."""
    path = next(photos.glob("*/*.jpg"))
    return Recipe(sources.Items([path] * count, range(count)), [Field("label")], **options)
