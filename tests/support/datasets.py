"""Data sets as users write them. Worker processes import this module, so it needs only NumPy."""

import collections
import io
import random

import numpy as np
from PIL import Image

Meta = collections.namedtuple("Meta", "name weight")


class Samples:
    """`count` samples, each made by `make(index)`."""

    def __init__(self, make, count=10):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def nested_sample(index):
    target = {"id": index, "meta": Meta(f"é{index}", index / 2)}
    return np.full((2, 3), index, np.float32), target


def nested():
    return Samples(nested_sample)


def random_sample(index):
    return {"id": index, "python": random.random(), "numpy": np.random.rand(2)}


def draws():
    return Samples(random_sample, 12)


def boxes_sample(index):
    if index == 7:
        raise KeyError("no annotation")
    target = {"boxes": np.ones((index % 3, 4), np.float32), "tokens": list(range(index))}
    return index, target | ({"rare": 5} if index == 1 else {})


def boxes():
    return Samples(boxes_sample, 100)


class Photos:
    """Gives the same pixels in each of the forms that a data set's images come in."""

    classes = ("cat", "dog")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = Image.new("P", (40 + index, 30), 1)
        image.putpalette([0, 0, 0, 200, 100, 50])
        file = io.BytesIO()
        image.save(file, "PNG")
        rgb = image.convert("RGB")
        return [image, rgb, np.asarray(rgb), file.getvalue()][index % 4], index % 2


def one_unsendable():
    return Samples(lambda index: (index, object() if index == 2 else "fine"), 6)


def not_a_dataset():
    return iter([1])
