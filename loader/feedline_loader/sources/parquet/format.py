"""What a Parquet file looks like, and which split of a data set it belongs to."""

import re
from collections.abc import Iterable

from feedline_loader.sources.shards.format import ShardFormat

MAGIC = b"PAR1"

PARQUET = ShardFormat(
    name="Parquet",
    file_name=re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE),
    has_signature=lambda head: head.startswith(MAGIC),
    signature_bytes=len(MAGIC),
    signature="the bytes 'PAR1'",
    may_be_empty=MAGIC.startswith,
    may_be_compressed=False,
    unit="row",
)

_NUMBERED_NAME = re.compile(r"([^/]+)-\d+-of-\d+[^/]*$")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)


def split_names(file_names: Iterable[str]) -> list[str]:
    """The splits that names like `train-00000-of-00002.parquet` or `test/0.parquet` refer to."""
    found = (_NUMBERED_NAME.search(name) or _SPLIT_WORD.search(name) for name in file_names)
    return sorted({match[1] for match in found if match})
