"""Chooses the arrays of an .npz file by their names, such as `x_train` and `y_train`."""

import re
from collections.abc import Mapping

from feedline_loader.sources.arrays.files import StoredArray
from feedline_protocol.errors import SourceError

_WORDS = {
    column: re.compile(rf"(?<![a-z])({words})(?![a-z0-9])")
    for column, words in {
        "image": "x|images?|imgs?|data|arr_0",
        "label": "y|labels?|targets?|arr_1",
        "mask": "masks?",
    }.items()
}
_PART = re.compile("train(ing)?|val(id(ation)?)?|test")


def _spaced(name: str) -> str:
    """In lower case, with the words of `trainX` and `ytest` apart."""
    return _PART.sub(r" \g<0> ", name.lower())


def describe(arrays: Mapping[str, StoredArray]) -> str:
    return ", ".join(f"{name!r} {array.shape}" for name, array in arrays.items()) or "no arrays"


def find_images(arrays: Mapping[str, StoredArray], title: str) -> StoredArray:
    """The only array that can hold images, or else the only one of those that is named so."""
    names = [name for name, array in arrays.items() if len(array.shape) >= 3] or list(arrays)
    names = [name for name in names if _WORDS["image"].search(_spaced(name))] or names
    if len(names) != 1:
        example = next((name for name in names if "train" in name), next(iter(names), "x"))
        raise SourceError(
            f"{title} holds {describe(arrays)}. Say which array has the images, as in "
            f"Arrays({title}, image={example!r})"
        )
    return arrays[names[0]]


def find_partner(column: str, images: str, arrays: Mapping[str, StoredArray]) -> StoredArray | None:
    """The array whose name is that of the `images`, with a word for the column in place."""
    wanted = _WORDS["image"].sub("*", _spaced(images))
    found = [
        array
        for name, array in arrays.items()
        if _WORDS[column].sub("*", _spaced(name)) == (wanted if "*" in wanted else "*")
        # Autoencoders and the like keep images in `y`.
        and (len(array.shape) < 3) == (column == "label")
    ]
    return found[0] if len(found) == 1 else None


def belongs_to_a_part(name: str) -> bool:
    """Whether the name is like `x_test`, so that the array describes other samples."""
    return any(
        words.search(_spaced(name)) and _PART.search(name.lower()) for words in _WORDS.values()
    )


def unused_label_warnings(arrays: Mapping[str, StoredArray]) -> list[str]:
    """For the columns of a source without labels. The presets would serve only its images."""
    found = {
        name: array
        for name, array in arrays.items()
        if len(array.shape) < 3 and _WORDS["label"].search(_spaced(name))
    }
    if not found:
        return []
    return [
        f"Arrays: no labels were chosen for the images {arrays['image'].title}, but the file also "
        f"holds {describe(found)}. Choose one with label="
    ]
