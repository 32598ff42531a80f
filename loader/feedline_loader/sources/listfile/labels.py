"""Converts the label texts of a list to integers, floats or class numbers."""

import itertools
import re
import unicodedata
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.files.labels import (
    Labels,
    check_numeric,
    class_name_warnings,
    encode_class_names,
    factorize,
)
from feedline_loader.sources.files.names import is_image_name
from feedline_loader.sources.listfile.cells import INTEGER_WITH_THOUSANDS, MISSING_VALUES, Cells
from feedline_loader.sources.listfile.headings import PLURALS, is_label
from feedline_loader.sources.listfile.layout import Layout
from feedline_loader.sources.listfile.lines import is_number
from feedline_loader.sources.listfile.samples import Samples
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids

_SEVERAL_NUMBERS = re.compile(r"[-+]?[\d.]+(?:([\s,;|'])\s*[-+]?[\d.]+)+")
_NAME_AND_BOX = re.compile(r"\S+( -?[\d.]+){4}.*")
_MAX_ROW_NUMBERS_CHECKED = 1000
_MAX_EXACT_FLOAT = 2**53


class LabelParser:
    """Collects labels as text, since their type is known only after the last line."""

    def __init__(self, layout: Layout) -> None:
        self.warnings: list[str] = []
        self._spec, self._layout = layout.spec, layout
        self.cells = Cells()
        self._counts = array("i")
        self._lines = array("I")
        self._are_lists = bool(self._spec.label_separator)

    def extend(self, samples: Samples) -> None:
        if samples.labels:
            self.cells.chunks.append(unicodedata.normalize("NFC", "\0".join(samples.labels)))
        self._counts.extend(samples.label_counts)
        self._lines.extend(samples.lines)
        self._are_lists |= samples.has_lists

    def parse(self) -> tuple[Labels | None, tuple[str, ...] | None]:
        """The labels and the class names."""
        if not self.cells.chunks:
            return None, self._spec.classes
        counts = np.frombuffer(self._counts, np.int32)
        self._check_counts(counts)
        value = self._spec.missing_label
        missing = None if value is None else self._replace_missing(value)
        labels, classes = self._parse_present(counts)
        if missing is not None and missing.any():
            values = labels.values.astype(np.float32) if isinstance(value, float) else labels.values
            values.reshape(-1)[missing] = value
            labels = replace(labels, values=values)
        return replace(labels, were_split=self._are_lists), classes

    def _replace_missing(self, value: float | str) -> NDArray[np.bool_] | None:
        """Replace the missing labels by a name. A number is no class name, and need not be in
        `classes`, so another label stands in for it, and the result says where to restore it."""
        are_numbers = not isinstance(value, str) and any(map(is_number, self.cells))
        markers = MISSING_VALUES if are_numbers else {""}
        missing = np.fromiter((text.lower() in markers for text in self.cells), np.bool_)
        present = (text for text in self.cells if text.lower() not in markers)
        fill = value if isinstance(value, str) else next(present, str(value))
        self.cells.chunks = [
            "\0".join(fill if text.lower() in markers else text for text in chunk.split("\0"))
            for chunk in self.cells.chunks
        ]
        return None if isinstance(value, str) else missing

    def _parse_present(self, counts: NDArray[np.int32]) -> tuple[Labels, tuple[str, ...] | None]:
        spec, classes = self._spec, self._spec.classes
        as_names = spec.label_type == "name" or (
            spec.label_type is None
            and (spec.label_from == "folder" or (classes and set(classes).issuperset(self.cells)))
        )
        if not as_names and (numbers := self._parse_numbers()) is not None:
            labels = check_numeric(Labels.from_flat(numbers, counts), classes, self._locate_label)
            self._check_row_numbers(labels.values)
            return labels, classes or self._multi_hot_class_names(labels)
        names, codes = factorize(self.cells)
        if not as_names:
            self._check_names(names, codes, counts.max() > 1)
            self._check_several_names(codes, counts)
            self._check_separators(names, codes)
        values, classes = encode_class_names(names, codes, classes, self._locate_label)
        self.warnings += [] if spec.classes else class_name_warnings(classes)
        return replace(Labels.from_flat(values, counts), are_names=True), classes

    def _check_row_numbers(self, values: NDArray[Any]) -> None:
        layout, first = self._layout, values[:_MAX_ROW_NUMBERS_CHECKED]
        is_guess = self._spec.label_column is None and not any(map(is_label, layout.label_headings))
        if not is_guess or values.shape != (len(self._counts),) or values.dtype.kind != "i":
            return
        is_before_path = layout.label_columns[0] < layout.rule.column % layout.width
        never_repeat = is_before_path and len(np.unique(first)) == _MAX_ROW_NUMBERS_CHECKED
        count_up = len(first) > (1 if is_before_path else 20) and (np.diff(first) > 0).all()
        if never_repeat or count_up:
            column = layout.name_of(layout.label_columns[0])
            self.warnings.append(
                f"{layout.title}: column {column} is read as labels, but looks like row numbers. "
                "If it is, pass label_from='folder', or label_column=() for no labels. If not, "
                f"pass label_column={column}"
            )

    def _check_separators(self, names: list[str], codes: Ids) -> None:
        is_plural = not set(PLURALS).isdisjoint(map(str.lower, self._layout.label_headings))
        pattern = re.compile(r"[|;]|^\[.*\]$" + ("|[, ]" if is_plural else ""))
        if not self._are_lists and (name := next(filter(pattern.search, names), None)):
            where = self._locate_label(int(np.argmax(codes == names.index(name))))
            separator = next((char for char in "|;, " if char in name), ",")
            self.warnings.append(
                f"{where}: {name!r:.80} is read as one class. If it is one, pass "
                f"label_type='name'. For several labels, pass label_separator={separator!r}"
            )

    def _multi_hot_class_names(self, labels: Labels) -> tuple[str, ...] | None:
        names = tuple(self._layout.label_headings)
        are_named = labels.is_multi_hot and len(set(names)) == len(names) == labels.values.shape[1]
        return names if are_named else None

    def _locate_row(self, row: int) -> str:
        return f"{self._layout.title}, line {self._lines[row]}"

    def _locate_label(self, position: int) -> str:
        return self._locate_row(int(np.searchsorted(np.cumsum(self._counts), position, "right")))

    def _check_counts(self, counts: NDArray[np.int32]) -> None:
        usual = int(np.bincount(counts).argmax())
        if counts.max() == 1 and counts.min() == 0 and not self._are_lists:
            raise SourceError(
                f"{self._locate_row(int(counts.argmin()))}: there is no label, although other "
                "lines have one. Add it, remove the line, pass missing_label= with its value, or "
                "pass label_column=() to read no labels"
            )
        if 0 < np.count_nonzero(counts != usual) <= len(counts) / 10 and not self._are_lists:
            row = int(np.argmax(counts != usual))
            self.warnings.append(
                f"{self._locate_row(row)} has {counts[row]} labels but most lines have {usual}, "
                "so labels are arrays of varying length. If that is a mistake, correct the line"
            )

    def _try_parse(self, parse: Callable[[str], float], dtype: type) -> NDArray[Any] | None:
        if any("_" in chunk for chunk in self.cells.chunks):
            return None  # Python would read the name 1_2 as twelve.
        try:
            return np.fromiter(map(parse, self.cells), dtype)
        except (ValueError, OverflowError):
            return None

    def _parse_numbers(self) -> NDArray[Any] | None:
        """The labels as numbers, or None if they should be read as class names."""
        label_type = self._spec.label_type
        if label_type != "float" and (integers := self._try_parse(int, np.int64)) is not None:
            return integers
        if label_type != "float" and self._layout.rule.delimiter == ";":
            self._check_thousands()
        clean = (lambda text: text.replace(",", ".")) if label_type == "float" else str
        floats = self._try_parse(lambda text: float(clean(text)), np.float64)
        if floats is None:
            if label_type is None:
                return None
            invalid = np.array([not is_number(clean(text)) for text in self.cells])
        elif label_type == "float":
            return floats.astype(np.float32)
        else:
            exact = np.abs(floats) < _MAX_EXACT_FLOAT
            whole = exact & (floats == np.rint(floats))
            if whole.all():
                return floats.astype(np.int64)  # MXNet writes class 3 as 3.000000.
            if label_type is None and exact.all():
                return floats.astype(np.float32)
            invalid = ~(whole if label_type else exact)
        position = int(invalid.argmax())
        text = next(itertools.islice(self.cells, position, None))
        raise SourceError(
            f"{self._locate_label(position)}: the label {text!r} is not a usable "
            f"{label_type or 'number'}. Correct it, or pass label_type= ('int', 'float' or 'name')"
            + (", or missing_label= with its value" if text.lower() in MISSING_VALUES else "")
        )

    def _check_thousands(self) -> None:
        """Reject labels like 1.200 among small integers: in a list with semicolons as delimiters,
        that often means 1200."""
        if all(map(INTEGER_WITH_THOUSANDS.fullmatch, self.cells)):
            position, text = next((i, t) for i, t in enumerate(self.cells) if "." in t)
            raise SourceError(
                f"{self._locate_label(position)}: the point in {text!r} may separate thousands. "
                "If so, remove it; if not, pass label_type='float'"
            )

    def _check_several_names(self, codes: Ids, counts: NDArray[np.int32]) -> None:
        if counts.max() == 1 or self._are_lists or self._spec.label_column is not None:
            return
        line = self._locate_row(int(np.argmax(counts > 1)))
        if self._layout.rule.delimiter == " ":
            raise SourceError(
                f"{line}: the words after the path may be one name or several. Pass "
                "label_type='name' for one, or label_separator=' ' for several"
            )
        if self._layout.header is None and counts.min() == counts.max():
            columns = codes.reshape(len(counts), -1)
            if not np.isin(columns[:, 0], columns[:, 1:]).any():
                raise SourceError(
                    f"{line}: it is not clear which columns are labels. Pass label_column= with "
                    "a position from 0, or a tuple for several"
                )

    def _check_names(self, names: list[str], codes: Ids, multi_label: bool) -> None:
        """Reject labels that could be class names but are more likely a mistake."""
        words = [name for name in names if not is_number(name)]

        def label_error(problem: str) -> SourceError:
            where = self._locate_label(int(np.argmax(codes == names.index(words[0]))))
            return SourceError(
                f"{where}: the label {words[0]!r} {problem}. If the labels are class names, pass "
                "label_type='name'"
            )

        if is_image_name(words[0]):
            raise label_error("is a path. Choose with path_column= and label_column=")
        if all(map(_SEVERAL_NUMBERS.fullmatch, words)):
            separator = next(char for char in words[0] if char not in "+-.0123456789")
            decimal = ", or label_type='float' for a decimal comma" if separator == "," else ""
            raise label_error(
                f"is ambiguous. Remove thousands separators, or pass label_separator={separator!r} "
                f"for several labels{decimal}"
            )
        if all(map(_NAME_AND_BOX.fullmatch, words)):
            raise label_error("ends in numbers. To drop them, pass label_from='first_word'")
        numeric = np.array([is_number(name) for name in names])
        has_gaps = numeric.any() and all(word.lower() in MISSING_VALUES for word in words)
        if has_gaps or numeric[codes].mean() >= (0.25 if multi_label else 0.5):
            hint = "Pick a column with label_column=" if multi_label else "Fix or remove the line"
            hint += ", or pass missing_label= with its value" if has_gaps else ""
            raise label_error(f"is not a number, although other labels are. {hint}")
