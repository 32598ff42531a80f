"""The labels of a data set of files: one per sample, a fixed number, or a varying number."""

import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import Column
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids

Locate = Callable[[int], str]
"""Maps a label's position among all labels to where the user wrote it, for error messages."""


@dataclass(frozen=True)
class Labels:
    values: NDArray[Any]
    """int64 or float32, of shape [samples] or [samples, k], or flat if there are `offsets`."""
    offsets: NDArray[np.int64] | None = None
    is_multi_hot: bool = False
    """Whether the labels are multi-hot: k flags per sample, where 1 means the class is present."""
    are_names: bool = False
    """Whether the values were made by numbering class names."""
    were_split: bool = False
    """Whether the values were made by splitting cells at a separator."""

    @property
    def are_sets(self) -> bool:
        """Whether each sample lists the numbers of its classes, as opposed to flags or values."""
        if self.is_multi_hot or self.values.dtype.kind != "i":
            return False
        is_rectangle = self.values.ndim == 2 and (self.are_names or self.were_split)
        return is_rectangle or self.offsets is not None

    @classmethod
    def from_flat(cls, values: NDArray[Any], counts: NDArray[np.integer[Any]]) -> "Labels":
        """`counts` says how many of the values belong to each sample."""
        if counts.min() != counts.max():
            return cls(values, np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]))
        return cls(values if counts[0] == 1 else values.reshape(len(counts), counts[0]))

    def take(self, ids: Ids) -> Column:
        if self.offsets is None:
            return self.values[ids]
        spans = zip(self.offsets[ids].tolist(), self.offsets[ids + 1].tolist(), strict=True)
        return [self.values[start:end].copy() for start, end in spans]

    def names(self, label: NDArray[Any], classes: Sequence[str]) -> str:
        """One sample's class names. A label such as -1 has no name."""
        numbers = np.flatnonzero(label == 1) if self.is_multi_hot else label.reshape(-1)
        return ", ".join(classes[int(i)] for i in numbers.tolist() if i in range(len(classes)))

    def num_classes(self) -> int | None:
        if self.is_multi_hot:
            return int(self.values.shape[1])
        if self.values.dtype.kind == "i":
            return int(self.values.max(initial=-1)) + 1 or None
        return None

    def digest_parts(self) -> list[bytes | memoryview]:
        """The labels' type, count per sample and values, as hashed for the listing digest."""
        dtype = "<f4" if self.values.dtype.kind == "f" else "<i8"
        if self.offsets is None:
            counts = np.full(len(self.values), self.values.size // len(self.values), "<u4")
        else:
            counts = np.diff(self.offsets).astype("<u4")
        values = np.ascontiguousarray(self.values, dtype).reshape(-1)
        return [dtype.encode(), counts.data, values.data]


def factorize(names: Iterable[str]) -> tuple[list[str], Ids]:
    """The distinct names in order of appearance, and each name's code: its index in that list."""
    distinct: dict[str, int] = {}
    codes = np.fromiter((distinct.setdefault(name, len(distinct)) for name in names), np.int64)
    return list(distinct), codes


def encode_class_names(
    names: Sequence[str], codes: Ids, classes: tuple[str, ...] | None, locate: Locate
) -> tuple[Ids, tuple[str, ...]]:
    """Turn the result of `factorize` into labels and classes. By default, classes are sorted."""
    classes = classes or tuple(sorted(names))
    # Names match in either Unicode form, because macOS writes NFD and typed text is NFC.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    label_of |= {name: label for label, name in enumerate(classes)}
    labels = [label_of.get(n, label_of.get(unicodedata.normalize("NFC", n), -1)) for n in names]
    values = np.array(labels, np.int64)[codes]
    if (values < 0).any():
        first = int(np.argmin(values))
        raise SourceError(
            f"{locate(first)}: the class {names[codes[first]]!r} is not in "
            f"classes={reprlib.repr(classes)}. Add it there, or remove it from the data"
        )
    return values, classes


def check_numeric(labels: Labels, classes: tuple[str, ...] | None, locate: Locate) -> Labels:
    """Check numeric labels against `classes`, and return them with `is_multi_hot` detected."""
    values = labels.values
    width = values.shape[1] if values.ndim == 2 else 0
    # Flags may be -1 as well as 0 and 1, because CelebA writes an absent class as -1.
    if width > 1 and ((values == 0) | (np.abs(values) == 1)).all():
        if classes is None or len(classes) == width:
            return Labels(values, is_multi_hot=True)
        if width > 2 and len(classes) > 2:
            raise SourceError(
                f"{locate(0)}: there are {width} flags, but classes= has {len(classes)} names. "
                "Give one name for each flag"
            )
    if classes is not None:
        invalid = (values < 0) | (values >= len(classes)) | (values.dtype.kind == "f")
        if invalid.any():
            first = int(np.argmax(invalid))
            raise SourceError(
                f"{locate(first)}: the label is {values.flat[first]}, but classes= names the "
                f"integers 0 to {len(classes) - 1}. Give a name for every label, or omit classes="
            )
    return labels


def class_name_warnings(classes: Sequence[str]) -> list[str]:
    """Likely mistakes in class names that were found in the data and sorted as text."""
    warnings = []
    if all(name.isdecimal() for name in classes) and sorted(classes, key=int) != list(classes):
        warnings.append(
            f"The class names are numbers but are sorted as text, {reprlib.repr(list(classes))}, "
            "so the labels are not in numeric order. Pass classes= in the order that you want"
        )
    seen: dict[str, str] = {}
    for name in classes:
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(" ."), name)
        if other != name:
            warnings.append(
                f"{other!r} and {name!r} are two classes. If you meant one class, spell them alike"
            )
            break
    return warnings
