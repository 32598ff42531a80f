"""What a Parquet file looks like, and which split of a data set it belongs to."""

import re
from collections.abc import Iterable
from pathlib import Path

from feedline_loader.sources.files.names import is_junk
from feedline_loader.sources.shards.format import ShardFormat
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError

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
_MAX_FOLDERS_PROBED = 8
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)


def split_names(file_names: Iterable[str]) -> list[str]:
    """The splits that names like `train-00000-of-00002.parquet` or `test/0.parquet` refer to."""
    found = (_NUMBERED_NAME.search(name) or _SPLIT_WORD.search(name) for name in file_names)
    return sorted({match[1] for match in found if match})


def hub_data_folder(folder: Path, roots: Roots) -> str | None:
    """The subfolder with the shards, if `folder` is a download from the Hugging Face Hub."""

    def has_shards(name: str) -> bool:
        files = roots.listdir(folder / name).files
        return any(PARQUET.file_name.search(file) and _NUMBERED_NAME.search(file) for file in files)

    listing = roots.listdir(folder)
    if "README.md" not in listing.files or any(map(PARQUET.file_name.search, listing.files)):
        return None
    subfolders = sorted(name for name in listing.folders if not is_junk(name))
    found = list(filter(has_shards, subfolders[:_MAX_FOLDERS_PROBED]))
    if len(found) > 1:
        raise SourceError(
            f"{str(folder)!r} has Parquet files in several folders, such as {found[0]!r} and "
            f"{found[1]!r}. Give the path of one of them"
        )
    return found[0] if found else None
