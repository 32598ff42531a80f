"""Gives a column of text cells its type: booleans, integers, floats or text."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.files.columns import StoredColumn

MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
INTEGER_WITH_THOUSANDS = re.compile(r"-?(\d{1,3}|[1-9]\d{0,2}(\.\d{3})+)")

# A leading zero or plus marks a code, such as 007. A float64 may round an integer of 16 digits.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,19})")
_FLOAT = r"-?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?|-?[iI]nf"
_TYPES: list[tuple[re.Pattern[str], Callable[[str], Any], type]] = [
    (_INTEGER, int, np.int64),
    (re.compile(r"0|[1-9][0-9]{0,19}"), int, np.uint64),
    (re.compile(_FLOAT), float, np.float64),
    (re.compile("true|false", re.IGNORECASE), lambda text: text.lower() == "true", np.bool_),
]
_DECIMAL_COMMA = re.compile(_FLOAT.replace(r"\.", ","))
_LOOSE_NUMBER = re.compile(r"[-+]?\d+([,.'\s]\d{3})*([,.]\d+)?([eE][-+]?\d+)?")
_CELLS_PROBED = 1000


class Cells:
    """Collects texts in chunks, so that millions of them never exist as Python objects at once."""

    def __init__(self) -> None:
        self.chunks: list[str] = []

    def extend(self, texts: list[str]) -> None:
        if texts:
            self.chunks.append("\0".join(texts))

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(chunk.split("\0") for chunk in self.chunks)

    def typed(self, delimiter: str) -> StoredColumn:
        """The first type that fits every cell. Text has no missing values: "NA" may be a word."""
        types = _TYPES
        if delimiter == ";":  # Where a comma is the decimal mark, 1.200 may mean 1200.
            comma = (_DECIMAL_COMMA, lambda text: float(text.replace(",", ".")), np.float64)
            is_unclear = self._all_match(INTEGER_WITH_THOUSANDS)
            types = [*(_TYPES[:2] if is_unclear else _TYPES), comma]
        if not any(self) or any(text.lower() not in MISSING_VALUES for text in self):
            for pattern, parse, dtype in types:
                with contextlib.suppress(OverflowError):
                    if self._all_match(pattern):
                        return self._parse(parse, dtype)
        first = list(itertools.islice(filter(None, self), _CELLS_PROBED))
        is_numeric = sum(bool(_LOOSE_NUMBER.fullmatch(text)) for text in first) > len(first) / 2
        strays = (t for t in self if t and not (t.isdecimal() or re.fullmatch(_FLOAT, t)))
        column = StoredColumn.from_bytes("str", map(str.encode, self))
        return replace(column, stray_text=next(strays, None) if is_numeric else None)

    def _parse(self, parse: Callable[[str], Any], dtype: type) -> StoredColumn:
        values: list[NDArray[Any]] = []
        gaps = []
        for texts in (chunk.split("\0") for chunk in self.chunks):
            parsed = {t: parse(t) for t in set(texts) if t.lower() not in MISSING_VALUES}
            values.append(np.fromiter(map(parsed.get, texts, itertools.repeat(0)), dtype))
            gaps.append(~np.fromiter(map(parsed.__contains__, texts), np.bool_))
        missing = np.concatenate(gaps) if any(map(np.any, gaps)) else None
        return StoredColumn(np.dtype(dtype).name, np.concatenate(values), None, missing)

    def _all_match(self, pattern: re.Pattern[str]) -> bool:
        return all(
            text.lower() in MISSING_VALUES
            for chunk in self.chunks
            for text in itertools.filterfalse(pattern.fullmatch, set(chunk.split("\0")))
        )
