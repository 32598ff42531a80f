"""`keep_classes`: a source with only some of its classes."""

import difflib
import reprlib
import unicodedata
from collections.abc import Sequence

import numpy as np

from feedline_loader.sources.base import Source
from feedline_loader.sources.mix import MixedSource
from feedline_loader.sources.sampling.subset import Subset
from feedline_loader.sources.sampling.values import LABEL, ValueReader
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import Mix


def keep_classes(reader: ValueReader, wanted: Sequence[int | str]) -> Source:
    """The samples of the wanted classes. Each class's new label is its position in `wanted`."""
    source = reader.source
    labels = reader.read("label", LABEL, "keep_classes")
    kept = np.array(_find_labels(source, wanted), np.int64)
    if len(set(kept.tolist())) < len(kept):
        raise SourceError(f"keep_classes={reprlib.repr(wanted)} names a class twice")
    classes = source.classes and tuple(source.classes[label] for label in kept)
    if not classes and (absent := np.setdiff1d(kept, labels)).size:
        raise SourceError(f"keep_classes has the label {absent[0]}, but no sample has that label")
    leaves_none = f"keep_classes={reprlib.repr(wanted)} leaves no sample of"
    is_kept = np.isin(labels, kept)
    if not is_kept.any():
        raise SourceError(f"{leaves_none} the data")
    weights = reader.spec.weights if isinstance(reader.spec, Mix) else None
    by_label = np.argsort(kept)
    subsets, first = [], 0
    for number, part in enumerate(reader.parts()):
        ids = np.flatnonzero(is_kept[first : first + part.source.count])
        if weights and weights[number] and not ids.size:
            raise SourceError(f"{leaves_none} source {number} of the Mix. Give it the weight 0")
        new = by_label[np.searchsorted(kept[by_label], labels[first + ids])]
        first += part.source.count
        subsets.append(Subset(part.source, ids, new, classes, len(kept)))
    result = MixedSource(subsets, classes) if isinstance(source, MixedSource) else subsets[0]
    warnings = reader.left_out_warnings(labels, "label", "keep_classes")
    result.warnings = [*result.warnings, *warnings]
    return result


def _find_labels(source: Source, wanted: Sequence[int | str]) -> list[int]:
    classes = source.classes or ()
    # Names match in either Unicode form, because macOS writes NFD and typed text is NFC.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    label_of |= {name: label for label, name in enumerate(classes)}

    def find(item: int | str) -> int:
        if isinstance(item, int):
            if label_of.get(str(item), item) != item:
                raise SourceError(
                    f"keep_classes has the label {item}, but the class named '{item}' has the "
                    f"label {label_of[str(item)]}. Give the classes' names, as strings"
                )
            if classes and not 0 <= item < len(classes):
                raise SourceError(
                    f"keep_classes has the label {item}, but the data's labels run from 0 to "
                    f"{len(classes) - 1}"
                )
            return item
        if not classes:
            raise SourceError(
                f"keep_classes has the name {item!r}, but the data's classes have no names. "
                "Give labels as integers, or name all the classes with classes="
            )
        label = label_of.get(item, label_of.get(unicodedata.normalize("NFC", item)))
        if label is None:
            close = difflib.get_close_matches(item, classes, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {reprlib.repr(classes)}"
            raise SourceError(f"keep_classes has {item!r}, but the data has no such class. {hint}")
        return label

    return list(map(find, wanted))
