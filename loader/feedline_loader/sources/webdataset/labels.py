"""The label column. Whole numbers and class names are served from the index."""

import os
from collections.abc import Callable

import numpy as np

from feedline_loader.sources.files.labels import class_name_warnings, encode_class_names
from feedline_loader.sources.webdataset.index import LabelKind, MemberIndex
from feedline_loader.sources.webdataset.values import Kinds
from feedline_protocol.columns import Column
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids


class IndexedLabels:
    """`column` must have labels, and none of the kind `OTHER`. `names` is `Source.names`."""

    def __init__(
        self,
        index: MemberIndex,
        column: str,
        classes: tuple[str, ...] | None,
        names: Callable[[Ids], list[bytes]],
    ) -> None:
        stored = index.labels(column)
        assert stored is not None
        self._kinds, self._numbers = stored
        self._column, self.classes = column, classes
        self._names = [name.decode() for name in index.metadata.label_names]
        self._label_of_name: Ids | None = None
        self.warnings: list[str] = []
        self._has_missing = not self._kinds.all()
        is_number, is_name = self._kinds == LabelKind.NUMBER, self._kinds == LabelKind.NAME
        # Labels of the rarer kind are bad samples, so that one corrupt label renumbers no others.
        self.are_names = bool(np.count_nonzero(is_name) > np.count_nonzero(is_number))
        self._kind = LabelKind.NAME if self.are_names else LabelKind.NUMBER

        def first_with(number: int) -> str:
            first = np.argmax((self._kinds == self._kind) & (self._numbers == number))
            return f"The sample {os.fsdecode(names(np.array([first]))[0])!r}"

        if self.are_names:
            self._number_names(np.unique(self._numbers[is_name]).astype(np.int64), first_with)
        else:
            self._check_numbers(first_with)
        highest = int(self._numbers.max(initial=0, where=is_number))
        self.num_classes = len(self.classes) if self.classes else highest + 1

    def take(self, ids: Ids, errors: dict[int, str]) -> Column:
        kinds, labels = self._kinds[ids], self._numbers[ids].astype(np.int64)
        is_good = kinds == self._kind
        if self._label_of_name is not None:
            labels[is_good] = self._label_of_name[labels[is_good]]
        for row in np.flatnonzero(~is_good & (kinds != LabelKind.MISSING)).tolist():
            errors.setdefault(row, f"its {self._column!r} {self._problem(kinds[row], labels[row])}")
        if not self._has_missing:
            return labels
        # One value in a row, like a field's default, so that every batch has the same form.
        return [row if good else None for row, good in zip(labels[:, None], is_good, strict=True)]

    def class_names(self, ids: Ids, errors: dict[int, str]) -> list[str | None]:
        classes = self.classes or ()
        pairs = zip(self.take(ids, errors), self._kinds[ids] == self._kind, strict=True)
        return [classes[label.item()] if is_good else None for label, is_good in pairs]

    def _problem(self, kind: int, number: int) -> str:
        if kind == LabelKind.NAME:
            return f"is {self._names[number]!r:.80}, but most labels are numbers"
        if kind == LabelKind.NUMBER:
            return f"is the number {number}, but most labels are class names"
        return "cannot be parsed"

    def _number_names(self, codes: Ids, first_with: Callable[[int], str]) -> None:
        found, given = [self._names[code] for code in codes], self.classes
        labels, self.classes = encode_class_names(
            found, np.arange(len(found)), given, lambda position: first_with(codes[position])
        )
        self._label_of_name = np.zeros(len(self._names), np.int64)
        self._label_of_name[codes] = labels
        self.warnings = [] if given else class_name_warnings(self.classes)

    def _check_numbers(self, first_with: Callable[[int], str]) -> None:
        is_number = self._kinds == LabelKind.NUMBER
        for extreme in (np.min, np.max) if self.classes else ():
            number = int(extreme(self._numbers, initial=0, where=is_number))
            if not 0 <= number < (count := len(self.classes or ())):
                raise SourceError(
                    f"{first_with(number)} has the label {number}, but classes= names the integers "
                    f"0 to {count - 1}. Give a name for every label, or omit classes="
                )


class StoredLabels:
    """Describes labels of which some are floats or lists. They are read like any other column."""

    def __init__(self, index: MemberIndex, column: str) -> None:
        stored, others = index.labels(column), index.metadata.other_labels[column]
        assert stored is not None
        is_number = stored[0] == LabelKind.NUMBER
        lengths = others.lengths | ({1} if is_number.any() else set())
        highest = max(others.highest, int(stored[1].max(initial=0, where=is_number)))
        are_integers = not others.kinds & ~(Kinds.BOOL | Kinds.INT)
        self.are_floats = bool(others.kinds & Kinds.FLOAT)
        self.are_sets = are_integers and len(lengths) > 1
        self.is_multi_hot = are_integers and not self.are_sets and max(lengths) > 1 >= highest
        self.num_classes = (
            max(lengths) if self.is_multi_hot else highest + 1 if are_integers else None
        )
