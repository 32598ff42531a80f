"""Expands a shell's brace patterns, such as `train-{000..099}.tar` and `{train,extra}/*.tar`."""

import itertools
import re
from collections.abc import Iterator

from feedline_protocol.errors import SourceError

_MAX_PATHS = 1_000_000
_RANGE = r"(\d{1,18})\.\.(\d{1,18})(?:\.\.(0{0,17}[1-9]\d{0,17}))?"
# An innermost group. Braces with neither a range nor a comma are ordinary characters.
_GROUP = re.compile(r"\{(?:" + _RANGE + r"|([^{},]*,[^{}]*))\}")


def has_braces(pattern: str) -> bool:
    return _GROUP.search(pattern) is not None


def expand_braces(pattern: str) -> list[str]:
    paths = list(itertools.islice(_expand(pattern), _MAX_PATHS + 1))
    if len(paths) > _MAX_PATHS:
        raise SourceError(
            f"The braces in {pattern!r} name more than {_MAX_PATHS:,} files. Check their ranges"
        )
    return list(dict.fromkeys(paths))


def _expand(pattern: str) -> Iterator[str]:
    if not (group := _GROUP.search(pattern)):
        yield pattern
        return
    first, last, step, alternatives = group.groups()
    for choice in alternatives.split(",") if alternatives else _numbers(first, last, step):
        yield from _expand(pattern[: group.start()] + choice + pattern[group.end() :])


def _numbers(first: str, last: str, step: str | None) -> Iterator[str]:
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 0
    direction = 1 if int(first) <= int(last) else -1
    for number in range(int(first), int(last) + direction, direction * int(step or 1)):
        yield str(number).zfill(width)
