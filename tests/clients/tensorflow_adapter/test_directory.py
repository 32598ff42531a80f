"""`image_dataset_from_directory`, against Keras's own."""

import keras
import numpy as np
import pytest

from feedline import FeedlineWarning, RecipeError
from feedline.tensorflow import image_dataset_from_directory
from support.images import picture

COMMON = {"batch_size": 5, "image_size": (40, 56), "shuffle": False, "verbose": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """PNGs, which both decode alike. Keras ignores the TIFF, and sorts "10" before "9"."""
    root = tmp_path_factory.mktemp("directory")
    for index in range(12):
        path = root / ("9", "10", "cat/young")[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(index, 30 + 7 * index, 101 - 5 * index).save(path)
    picture(0).save(root / "9" / "other.tiff")
    return root


def both(folder, server, **arguments):
    arguments = COMMON | arguments
    ours = image_dataset_from_directory(folder, server=server, **arguments)
    return ours, keras.utils.image_dataset_from_directory(folder, **arguments)


def arrays(data):
    return [np.concatenate(parts) for parts in zip(*map(keras.tree.flatten, data), strict=True)]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"label_mode": "categorical", "data_format": "channels_first"},
        {"label_mode": "binary", "class_names": ["cat", "9"]},
        {"label_mode": None, "color_mode": "grayscale", "image_size": 32},
        {"labels": list(range(24, 0, -2)), "crop_to_aspect_ratio": True},
        {"labels": [n / 4 for n in range(12)], "validation_split": 0.25, "subset": "training"},
    ],
    ids=str,
)
def test_gives_what_keras_gives(folder, server, arguments):
    ours, theirs = both(folder, server, **arguments)
    assert ours.element_spec == theirs.element_spec
    assert len(ours) == len(theirs)
    assert (ours.class_names, ours.file_paths) == (theirs.class_names, theirs.file_paths)
    (images, *labels), (their_images, *their_labels) = arrays(ours), arrays(theirs)
    assert np.abs(images - their_images.round()).max() <= (2 if "color_mode" in arguments else 1)
    np.testing.assert_array_equal(labels, their_labels)


def test_nearest_keeps_uint8(folder, server):
    images, theirs = (arrays(each)[0] for each in both(folder, server, interpolation="nearest"))
    assert images.dtype == theirs.dtype == np.uint8
    assert (images != theirs).mean() < 0.02


def test_padding_places_the_image_within_one_pixel(folder, server):
    padded = both(folder, server, pad_to_aspect_ratio=True)
    for image, theirs in zip(*(arrays(each)[0] for each in padded), strict=True):
        shifts = [np.roll(theirs, shift, (0, 1)) for shift in ((0, 0), (0, 1), (1, 0))]
        assert min(np.abs(image - shifted).max() for shifted in shifts) <= 1


def test_a_shuffled_split_has_the_samples_and_labels_of_keras(folder, server):
    split = {"shuffle": True, "seed": 7, "validation_split": 0.25, "subset": "both"}
    (train, held_out), theirs = both(folder, server, labels=list(range(12)), **split)
    assert arrays(held_out)[1].tolist() == arrays(theirs[1])[1].tolist()
    first, second = (arrays(train)[1].tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(arrays(theirs[0])[1].tolist())


def test_ranks_share_the_samples_without_a_seed(folder, server):
    arguments = COMMON | {"labels": list(range(12)), "shuffle": True, "server": server}
    ranks = [
        image_dataset_from_directory(folder, rank=n, world_size=2, **arguments) for n in (0, 1)
    ]
    assert sorted(label for data in ranks for label in arrays(data)[1]) == list(range(12))


def test_recipe_options_and_single_samples(folder, server):
    dropping = image_dataset_from_directory(folder, server=server, last_batch="drop", **COMMON)
    assert [len(labels) for _, labels in dropping] == [5, 5]
    ours, theirs = both(
        folder, server, batch_size=None, label_mode="binary", class_names=["9", "10"]
    )
    assert ours.element_spec == theirs.element_spec


def test_what_differs_from_keras_is_said(folder, server):
    with pytest.warns(FeedlineWarning, match="lanczos3"):
        both(folder, server, interpolation="lanczos3")
    with pytest.raises(RecipeError, match="rgba"):
        both(folder, server, color_mode="rgba")
