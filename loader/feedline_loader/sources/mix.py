"""`Mix`: the concatenation of several sources, which are called its parts."""

import copy
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from feedline_loader.sources.base import Rows, Source, SourceContext, short_digest
from feedline_protocol import sources as specs
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids, Words
from feedline_protocol.messages import NO_LABEL


def open_mix(
    spec: specs.Mix,
    context: SourceContext,
    open_source: Callable[[specs.Source, SourceContext], Source],
) -> Source:
    def open_part(part: specs.Source, classes: tuple[str, ...] | None) -> Source:
        return open_source(msgspec.structs.replace(part, classes=classes), context)

    def open_with_own_classes(part: specs.Source) -> Source:
        if part.keep_classes:
            # The mix's classes do not list the classes that this part leaves out.
            return open_source(part, context)
        source = open_part(part, part.classes or spec.classes)
        if source.is_multi_hot and spec.classes and not part.classes:
            # The labels are 0/1 flags, one per class, and a list file's header may name the classes
            # in another order than the mix. If so, keep the header's order: `_Renumbering` will
            # reorder the flags.
            by_header = open_part(part, None)
            if sorted(by_header.classes or ()) == sorted(spec.classes):
                source, by_header = by_header, source
            by_header.close()
        return source

    parts = list(map(open_with_own_classes, spec.sources))
    class_lists = {part.classes for part in parts if part.classes}
    if spec.classes or len(class_lists) <= 1:
        classes = spec.classes or next(iter(class_lists), None)
    else:
        classes = tuple(sorted({name for names in class_lists for name in names}))
    if class_lists - {classes}:
        # A class name must have the same label in every part. A part that stores numbers and has
        # its own class list is renumbered as it is read. Any other part whose classes differ from
        # the mix's is reopened with the mix's classes.
        for number, part in enumerate(parts):
            if part.classes != classes and (part.labels_are_names or not part.classes):
                part.close()
                parts[number] = open_part(spec.sources[number], classes)
    return MixedSource(parts, classes)


class _Renumbering:
    """Turns the labels of one part into labels of the mix, by their class names."""

    def __init__(self, number: int, part: Source, classes: tuple[str, ...]) -> None:
        names, self._is_multi_hot = part.classes or (), part.is_multi_hot
        label_of = {name: label for label, name in enumerate(classes)}
        if unknown := [name for name in names if name not in label_of]:
            raise SourceError(
                f"Mix: the class {unknown[0]!r} of source {number} is not in "
                f"classes={reprlib.repr(classes)}. Add it there, or omit the Mix's classes="
            )
        if part.is_multi_hot and len(names) != len(classes):
            raise SourceError(
                f"Mix: source {number} has no flag for the class "
                f"{min(set(classes) - set(names))!r}. Give every source the same flags"
            )
        self._labels = np.array([label_of[name] for name in names], np.int64)
        self._numbers = set(range(len(names)))

    def of_labels(self, labels: Ids) -> Ids:
        fits = (labels >= 0) & (labels < len(self._labels))
        return np.where(fits, self._labels.take(labels, mode="clip"), NO_LABEL)

    def apply(self, rows: Rows) -> None:
        values: list[Any] = list(rows.columns["label"])
        for row, value in enumerate(values):
            if not isinstance(value, np.ndarray | np.generic):
                continue
            if self._is_multi_hot and value.shape == self._labels.shape:
                values[row] = np.asarray(value)[np.argsort(self._labels)]
            elif not self._is_multi_hot and self._numbers.issuperset(value.flat):
                values[row] = self._labels[value.astype(np.int64)].astype(value.dtype)
            else:
                reason = f"its label {value} does not fit its source's {len(self._labels)} classes"
                rows.errors.setdefault(row, reason)
        rows.columns["label"] = values


class MixedSource(Source):
    """Has the columns of its parts, plus `source`: the number of the part that a row is from."""

    def __init__(self, parts: Sequence[Source], classes: tuple[str, ...] | None) -> None:
        self.parts = parts
        self._renumberings = {
            number: _Renumbering(number, part, classes)
            for number, part in enumerate(parts)
            if classes and part.classes not in (None, classes)
        }
        self.part_counts = tuple(part.count for part in parts)
        self._starts = np.cumsum([0, *self.part_counts])
        self.count = int(self._starts[-1])
        self.classes = classes
        counts = [len(classes or ()), *(part.num_classes or 0 for part in parts)]
        self.num_classes = max(counts) or None
        self.runs_code = any(part.runs_code for part in parts)
        self.is_multi_hot = all(part.is_multi_hot for part in parts)
        self.labels_are_sets = any(part.labels_are_sets for part in parts) and not any(
            part.is_multi_hot for part in parts
        )
        self.table_columns = {
            name: column._replace(digest=" ".join(str(p.table_columns.get(name)) for p in parts))
            for part in parts
            for name, column in part.table_columns.items()
        }
        self.derived_columns = [name for part in parts for name in part.derived_columns]
        self.listing_digest = short_digest(" ".join(part.listing_digest for part in parts).encode())
        self.content_digest = short_digest(" ".join(part.content_digest for part in parts).encode())
        self.layout = " ".join(f"Source {n}: {p.layout}" for n, p in enumerate(parts) if p.layout)
        self.warnings = [warning for part in parts for warning in part.warnings]
        self.damage = [warning for part in parts for warning in part.damage]
        self._in_part: dict[str, list[bool]] = {}
        """For each column that was passed to `require`, whether each part has it."""

    def columns(self) -> list[str]:
        names = [name for part in self.parts for name in part.columns()]
        return list(dict.fromkeys([*names, "source"]))

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column == "source":
            return True
        self._in_part[column] = [part.require(column, optional=optional) for part in self.parts]
        return any(self._in_part[column])

    def names(self, ids: Ids) -> list[bytes]:
        names = [b""] * len(ids)
        for number, rows, part_ids in self._group_by_part(ids):
            for row, name in zip(rows, self.parts[number].names(part_ids), strict=True):
                names[row] = b"%d:%s" % (number, name)
        return names

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        return self.read_seeded(ids, columns, ids.astype(np.uint64))

    def read_seeded(self, ids: Ids, columns: Sequence[str], seeds: Words) -> Rows:
        merged: dict[str, Any] = {column: [None] * len(ids) for column in columns}
        errors = {}
        for number, rows, part_ids in self._group_by_part(ids):
            present = [name for name in columns if self._may_have(number, name)]
            part = self.parts[number].read_seeded(part_ids, present, seeds[rows])
            if number in self._renumberings and "label" in present:
                self._renumberings[number].apply(part)
            errors.update({rows[row]: reason for row, reason in part.errors.items()})
            for name, column in part.columns.items():
                values = merged[name]
                for row, value in zip(rows, column, strict=True):
                    # Scalars become 1-D arrays, as in TFRecord, so that all parts' labels match.
                    values[row] = np.array([value]) if isinstance(value, np.generic) else value
        if "source" in columns:
            merged["source"] = self._part_numbers(ids)
        return Rows(merged, errors)

    def with_window(self, size: int) -> Source:
        mixed = copy.copy(self)
        mixed.parts = [part.with_window(size) for part in self.parts]
        return mixed

    def renumber(self, number: int, labels: Ids) -> Ids:
        """The mix's labels for labels of part `number`. NO_LABEL for a label of no class."""
        renumbering = self._renumberings.get(number)
        return renumbering.of_labels(labels) if renumbering else labels

    def is_current(self) -> bool:
        return all(part.is_current() for part in self.parts)

    def is_intact(self) -> bool:
        return all(part.is_intact() for part in self.parts)

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def _may_have(self, number: int, column: str) -> bool:
        if column == "source":
            return False
        return self._in_part[column][number] or self.parts[number].runs_code

    def _part_numbers(self, ids: Ids) -> Ids:
        return np.searchsorted(self._starts, ids, side="right").astype(np.int64) - 1

    def _group_by_part(self, ids: Ids) -> Iterator[tuple[int, list[int], Ids]]:
        """Yields a part's number, its rows in the batch, and their ids within the part."""
        numbers = self._part_numbers(ids)
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            yield number, rows.tolist(), ids[rows] - self._starts[number]


def parts_of(source: Source) -> Sequence[Source]:
    """The parts of a mix, or else the source itself."""
    return source.parts if isinstance(source, MixedSource) else [source]
