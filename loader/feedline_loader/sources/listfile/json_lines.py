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


def is_json(head: list[Line]) -> bool:
    first = next((text for _, text in head if not text.startswith(("#", "//", "```"))), "")
    return bool(_JSON_START.match(first))


def as_csv(head: list[Line], title: str) -> list[Line]:
    """The first lines as CSV with a header, so that one set of rules finds every list's layout."""
    records = list(_records(head, title))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(n, [_text(record.get(key)) for key in header]) for n, record in records]
    return [
        (number, ",".join('"' + cell.replace('"', '""').replace("\n", " ") + '"' for cell in row))
        for number, row in [(head[0][0], header), *rows]
    ]


def read_records(
    lines: Iterable[Line], layout: Layout, columns: dict[str, list[Any]]
) -> Iterator[Samples]:
    """Yields the paths and labels, and adds the values of all other keys to `columns`."""
    header, rule, samples = layout.header or [], layout.rule, Samples()
    files = {
        layout.mask,
        *(rule.template.columns if rule.template else [rule.column % len(header)]),
    }
    keys = [header[i] for i in layout.label_columns]
    not_kept = {header[i] for i in range(len(header)) if i not in layout.other_columns}
    for row, (number, record) in enumerate(_records(lines, layout.title)):
        where = f"{layout.title}, line {number}"
        cells = [_text(record.get(key)) if i in files else "" for i, key in enumerate(header)]
        if not (path := rule.path(cells)) or "\0" in "".join(cells):
            raise SourceError(f"{where}: there is no image path. Correct or remove the line")
        values = [record.get(key) for key in keys]
        flat = list(itertools.chain(*(v if isinstance(v, list) else [v] for v in values)))
        if any(isinstance(v, list | dict) or "\0" in _text(v) for v in flat):
            raise SourceError(
                f"{where}: {values[0]!r:.80} cannot be a label. Pass label_column= with another "
                "key, or () for none"
            )
        samples.has_lists |= any(isinstance(value, list) for value in values)
        samples.has_numbers |= any(isinstance(value, int | float) for value in flat)
        labels = [_text(int(value) if isinstance(value, bool) else value) for value in flat]
        samples.add(number, path, labels, layout)
        if layout.mask is not None:
            samples.cells[layout.mask].append(cells[layout.mask])
        for key, value in record.items():
            if key not in not_kept:
                column = columns.setdefault(key, [])
                column += [None] * (row - len(column))
                column.append(value)
        if len(samples.paths) >= CHUNK_SAMPLES:
            yield samples
            samples = Samples()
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


def _text(value: Any) -> str:
    return "" if value is None else str(value)
