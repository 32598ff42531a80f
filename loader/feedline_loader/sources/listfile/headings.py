"""Tells from a table's headings what its columns hold."""

import re
from collections.abc import Collection
from pathlib import Path

from feedline_loader.sources.files.columns import normalize
from feedline_loader.sources.listfile.lines import is_number
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import ListFile

METADATA_FILES = ("metadata.jsonl", "metadata.csv")
"""The lists that Hugging Face's `datasets` looks for in a folder of images."""

_PATH = re.compile(r"(image|img|file|photo)?s?_?(path|name|file|id)?s?")
_LABEL = re.compile(r"(label|class|target|category|y)(e?s)?_?(id|idx|index|name|\d+)?")
MASK = re.compile(r".*(mask|seg|annotation|trimap).*|gt")
PLURALS = ("labels", "classes", "targets", "tags")
_INDEX = re.compile(r"|#|id|idx|index|no\.?|row|unnamed:_0|(image|img)_?id")
_NO_LABEL = re.compile(r"notes|remarks|comments|url|split")
_CAPTION = re.compile(r"(.*_)?(caption|text|title|prompt|description|sentence)s?_?\d*")


def is_path(heading: str) -> bool:
    return bool(_PATH.fullmatch(normalize(heading)))


def is_label(heading: str) -> bool:
    return bool(_LABEL.fullmatch(normalize(heading)))


def is_unlikely_label(heading: str) -> bool:
    return any(pattern.fullmatch(normalize(heading)) for pattern in (_NO_LABEL, _CAPTION))


def label_columns(
    header: list[str], samples: list[list[str]], paths: Collection[int], spec: ListFile, where: str
) -> tuple[int, ...]:
    """The columns of labels, if there is only one plausible choice. `paths` make up the path."""
    names = list(map(normalize, header))
    others = [i for i, name in enumerate(names) if i not in paths and not _INDEX.fullmatch(name)]
    if not others and 0 in paths and len(header) == len(paths) + 1 == 2:
        return (1,)  # In a list such as "image,id", the id is the label, not a row number.
    are_unlikely = all(is_unlikely_label(names[i]) for i in others)
    others = [i for i in others if are_unlikely or not _NO_LABEL.fullmatch(names[i])]
    # Next to an x, a y is a coordinate. A template may use the label, as in {class}/{file}.
    xs = {"y" + names[i][1:] for i in others if names[i].startswith("x")}
    named = [i for i, name in enumerate(names) if is_label(name) and name not in xs]
    named = [i for i in named if i not in paths or len(paths) > 1]
    chosen = [i for i in named if names[i] in ("label", "labels")] or named or others
    values = {cells[i] for cells in samples for i in chosen if i < len(cells)} - {""}
    numbered = all(names[i][-1:].isdigit() for i in chosen)
    flags = all(is_number(value) and float(value) in (-1, 0, 1) for value in values)
    if len(chosen) == 1 or numbered or flags:
        return tuple(chosen)
    # Hugging Face's metadata files often have many columns and no label.
    if not named and (are_unlikely or Path(spec.path).name in METADATA_FILES):
        return ()
    headings = tuple(header[i] for i in chosen)
    raise SourceError(
        f"{where}: any of the columns {headings} may be the label. Pass "
        f"label_column={headings[0]!r}, a tuple for several, or () for none"
    )
