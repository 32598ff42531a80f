"""Indexes a table whose values are already typed, as in `Items` and Parquet."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline_loader.sources.files.columns import store_columns
from feedline_loader.sources.files.index import ChooseEncoding, FileIndex, NameBuffer, build_index
from feedline_loader.sources.files.labels import (
    Labels,
    Locate,
    check_numeric,
    class_name_warnings,
    encode_class_names,
    factorize,
)
from feedline_loader.storage.versions import FileVersion
from feedline_protocol.columns import Column
from feedline_protocol.errors import SourceError


@dataclass(frozen=True)
class Table:
    """A row for each sample. To read it: `FileSource(title, root, table.index(...), context)`."""

    locate: Locate
    """Maps a row's number to where the user finds the row, for error messages."""
    paths: Sequence[str]
    labels: Sequence[Any] | None = None
    """For each row a number, a class name, or a list of either."""
    masks: Sequence[str] | None = None
    columns: Mapping[str, Column] = field(default_factory=dict)
    """The other columns: arrays, or lists of Python values with None for a missing value."""
    layout: str = ""
    path_encoding: str | ChooseEncoding = "utf-8"

    def index(
        self, classes: tuple[str, ...] | None, versions: dict[bytes, FileVersion]
    ) -> FileIndex:
        """`versions` has the version of each file that the table was read from."""
        names = self._names(self.paths, "image")
        masks = None if self.masks is None else self._names(self.masks, "mask")
        labels, found = self._parse_labels(classes)
        warnings = class_name_warnings(found) if found and not classes else []
        columns = dict(store_columns(self.columns))
        return build_index(
            names, masks, labels, found, warnings, versions, columns=columns, layout=self.layout
        )

    def _refuse_first(
        self, rows: Sequence[Any], is_bad: Callable[[Any], bool], problem: str
    ) -> None:
        for number, row in enumerate(rows):
            if is_bad(row):
                raise SourceError(f"{self.locate(number)}: " + problem.format(f"{row!r:.80}"))

    def _names(self, paths: Sequence[str], kind: str) -> NameBuffer:
        self._refuse_first(
            paths,
            lambda path: not isinstance(path, str) or not path or "\0" in path,
            f"the {kind} path is {{}}. Correct it, or remove the row",
        )
        return NameBuffer(paths, self.path_encoding)

    def _parse_labels(
        self, classes: tuple[str, ...] | None
    ) -> tuple[Labels | None, tuple[str, ...] | None]:
        if self.labels is None:
            return None, classes
        given = self.labels.tolist() if isinstance(self.labels, np.ndarray) else self.labels
        rows = [label if isinstance(label, tuple | list) else (label,) for label in given]
        flat = list(itertools.chain.from_iterable(rows))
        counts = np.array(list(map(len, rows)))

        def locate(position: int) -> str:
            return self.locate(int(np.searchsorted(counts.cumsum(), position, "right")))

        def shaped(values: Any) -> Labels:
            are_1_tuples = (counts == 1).all() and rows[0] is given[0]
            return Labels(values[:, None]) if are_1_tuples else Labels.from_flat(values, counts)

        types = set(map(type, flat))
        if types == {str}:
            numbers, classes = encode_class_names(*factorize(flat), classes, locate)
            return replace(shaped(numbers), are_names=True), classes
        if not types <= {bool, int, float}:
            self._refuse_first(
                given,
                lambda label: label is None,
                "there is no label. Add it, or remove the row",
            )
            position = next(i for i, value in enumerate(flat) if not isinstance(value, int | float))
            raise SourceError(
                f"{locate(position)}: the label is {flat[position]!r:.80}, but labels must be all "
                "names or all numbers"
            )
        try:
            values = np.array(flat, np.float32 if float in types else np.int64)
        except OverflowError:
            position = next(i for i, value in enumerate(flat) if abs(value) >= 2**63)
            raise SourceError(
                f"{locate(position)}: the label does not fit in 64 bits. Give labels as names"
            ) from None
        return check_numeric(shaped(values), classes, locate), classes
