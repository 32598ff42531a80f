"""Reads a list that has a JSON object on each line."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from feedline_loader.sources.listfile.layout import Layout
from feedline_loader.sources.listfile.lines import Line
from feedline_loader.sources.listfile.samples import CHUNK_SAMPLES, Samples
from feedline_protocol.errors import SourceError

_JSON_START = re.compile(r"""\s*(\[\s*$|(\[\s*)?\{\s*(["']|$))""")
_MAX_PATH = 4096


def is_json(head: list[Line]) -> bool:
    first = next((text for _, text in head if not text.startswith(("#", "//", "```"))), "")
    return bool(_JSON_START.match(first))


def as_csv(head: list[Line], title: str) -> list[Line]:
    """The first lines as CSV with a header, so that one set of rules finds every list's layout."""
    records = list(_records(head, title))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(n, [_text(record.get(key))[:_MAX_PATH] for key in header]) for n, record in records]
    return [
        (number, ",".join('"' + cell.replace('"', '""').replace("\n", " ") + '"' for cell in row))
        for number, row in [(head[0][0], header), *rows]
    ]


def read_records(
    lines: Iterable[Line], layout: Layout, columns: dict[str, list[Any]]
) -> Iterator[Samples]:
    """Yields the paths and labels, and adds the values of all other keys to `columns`."""
    header, records, count = layout.header or [], _records(lines, layout.title), 0
    files = {layout.mask, *layout.path_columns}
    not_kept = {key for i, key in enumerate(header) if i not in layout.other_columns}
    while chunk := dict(itertools.islice(records, CHUNK_SAMPLES)):
        rows, samples = chunk.values(), Samples()
        texts = [
            [_text(row.get(key)) for row in rows] if i in files else [""] * len(rows)
            for i, key in enumerate(header)
        ]
        for (number, row), *cells in zip(chunk.items(), *texts, strict=True):
            labels: list[str] = []
            for i in layout.label_columns:
                value = row.get(header[i])
                samples.has_lists |= isinstance(value, list)
                labels += map(_label_text, value if isinstance(value, list) else [value])
            if not (path := layout.rule.path(cells)) or "\0" in "".join(cells):
                problem = "there is no image path. Correct or remove the line"
                raise SourceError(f"{layout.title}, line {number}: {problem}")
            if "\0" in "".join(labels):
                raise SourceError(
                    f"{layout.title}, line {number}: a label must be a number, a name, or a list "
                    "of them. Pass label_column= with another key, or () for none"
                )
            samples.add(number, path, labels, layout)
        if layout.mask is not None:
            samples.cells[layout.mask] = texts[layout.mask]
        for key in dict.fromkeys(itertools.chain(columns, *rows)):
            if key not in not_kept:
                column = columns.setdefault(key, [])
                column += [None] * (count - len(column)) + [row.get(key) for row in rows]
        count += len(rows)
        yield samples


def _records(lines: Iterable[Line], title: str) -> Iterator[tuple[int, dict[str, Any]]]:
    # Python's `json` writes a missing number as NaN.
    decode = json.JSONDecoder(parse_constant=lambda n: None if n == "NaN" else float(n)).decode
    for number, text in lines:
        if not text.strip():
            continue
        try:
            yield number, dict(_flatten(decode(text), ""))
        except (ValueError, RecursionError, AttributeError):
            raise SourceError(
                f"{title}, line {number}: {text[:80]!r} is not one whole JSON object. A JSON Lines "
                "file has one on each line, as from pandas' to_json(orient='records', lines=True)"
            ) from None


def _flatten(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Names the values in nested objects `outer.inner`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key.strip(), value


def _label_text(value: Any) -> str:
    """NUL if the value cannot be a label."""
    if isinstance(value, list | dict):
        return "\0"
    return _text(int(value) if isinstance(value, bool) else value)


def _text(value: Any) -> str:
    return "" if value is None else str(value)
