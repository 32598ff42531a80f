"""Decodes a list file into lines, and splits lines into cells."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from feedline_protocol.errors import SourceError

Line = tuple[int, str]
"""A line's number, from 1, and its text."""

SplitLine = tuple[int, str, list[str]]
"""A line's number, text and cells."""

_MAX_LINE_LENGTH = 1 << 24
_BLOCK_BYTES = 1 << 20
_MAX_LINES_IN_CELL = 100_000
# With these delimiters, text is often written unquoted, so a cell may just start with a quotation.
_STARTS_WITH_QUOTATION = {
    delimiter: re.compile(rf'(^|[{delimiter}]) *"([^"{delimiter}]|"")*" *[^"{delimiter} ]')
    for delimiter in "\t|"
}

csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_LENGTH))


def read_lines(file: BinaryIO, encoding: str, title: str, skip: int = 0) -> Iterator[Line]:
    """The file's lines after the first `skip`, without line endings of any kind."""
    file.seek(0)
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    number, partial_line = 1, ""

    def encoding_error(before: str) -> SourceError:
        line = number + before.count("\n")
        return SourceError(
            f"{title}, line {line}: this is not {encoding} text. If the file is a list, pass "
            "encoding= (such as 'cp1252' or 'utf-16'), or save it as UTF-8"
        )

    while True:
        block = file.read(_BLOCK_BYTES)
        try:
            text = partial_line + decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise encoding_error(error.object[: error.start].decode(codec, "replace")) from None
        except UnicodeError:
            raise encoding_error("") from None
        if "\0" in text:
            raise encoding_error(text.partition("\0")[0])
        # A concatenation of files has a byte order mark at the start of each.
        lines = text.replace("\n\ufeff", "\n").split("\n")
        partial_line = lines.pop() if block else ""
        yield from itertools.islice(enumerate(lines, number), max(0, skip + 1 - number), None)
        number += len(lines)
        if not block:
            return
        if len(partial_line) > _MAX_LINE_LENGTH:
            raise SourceError(
                f"{title}, line {number}: the line has over {_MAX_LINE_LENGTH:,} characters. "
                "A list has one path per line"
            )


def read_head(lines: Iterator[Line], count: int) -> list[Line]:
    """The first lines that are not blank. If they end inside quotes, also the closing line."""
    head = list(itertools.islice((line for line in lines if line[1].strip()), count))
    if sum(text.count('"') for _, text in head) % 2:
        rest = itertools.islice(lines, _MAX_LINES_IN_CELL)
        head += itertools.islice((line for line in rest if line[1].count('"') % 2), 1)
    return head


def split_lines(lines: Iterable[Line], delimiter: str, title: str) -> Iterator[SplitLine]:
    """Quoting follows CSV. A space as the delimiter means any run of whitespace."""
    remaining = iter(lines)
    pending: list[str] = []

    def next_line() -> str:
        # The CSV reader asks for a further line only while a quoted cell is open.
        return (pending.pop() if pending else next(remaining)[1]).rstrip(" ") + "\n"

    csv_reader = csv.reader(
        iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    separator = None if delimiter == " " else delimiter
    quotation = _STARTS_WITH_QUOTATION.get(delimiter)
    for number, text in remaining:
        if '"' not in text or (quotation and quotation.search(text)):
            yield number, text, text.split(separator)
            continue
        pending.append(text if separator else text.replace("\t", " "))
        try:
            cells = next(csv_reader)
        except csv.Error:
            raise SourceError(
                f"{title}, line {number}: a quote is not closed where its column ends, in "
                f'{text[:200]!r}. Close it, and write a quote within quotes as ""'
            ) from None
        yield number, text, cells


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text
