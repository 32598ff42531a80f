"""Says what a file is by its first bytes, for the error when it is given to the wrong source."""

import re
from pathlib import Path

from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError

_HEAD_BYTES = 4096
_UNPACK = "archive. Unpack it, or convert it to zip or tar"
_SAVE_ARRAYS = "Load it in Python, and pass its arrays to Arrays(image=..., label=...)"
# The lookahead rules out JSON Lines.
COCO_START = rb'(?!.*\n\{)\s*\{.*"(images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]]'

# The first match wins. No pattern may match the start of a list of images.
_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    rb"\xff\xd8\xff": "a JPEG image. Name the folder of images as the source",
    rb"\x89PNG": "a PNG image. Name the folder of images as the source",
    rb"\x93NUMPY": "a NumPy array. Read it with Arrays(...)",
    rb"PK\x03\x04.{26}[^/\0]+\.npy": "a NumPy .npz archive. Read it with Arrays(...)",
    rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "a spreadsheet or another office document. Save its table as CSV"
    ),
    rb"PK\x03\x04.{26}[^/]+/data\.pkl|\x80[\x02-\x05]": (
        f"a pickle or a PyTorch file, which is never loaded because it can run code. {_SAVE_ARRAYS}"
    ),
    rb"PK\x03\x04": "a ZIP archive. Read its class folders with Folder(...), or unpack it",
    rb".{257}ustar[ \0]": (
        "a tar archive. Read its class folders with Folder(...), or its samples with "
        "WebDataset(...)"
    ),
    rb"PAR1[\0-\x1f]": "a Parquet file. Read it with Parquet(...)",
    rb"ARROW1\0|\xff\xff\xff\xff..\0\0": "an Arrow file. Convert it with to_parquet()",
    rb"\x89HDF|MATLAB \d\.\d MAT-file": f"an HDF5 or MATLAB file. {_SAVE_ARRAYS}",
    rb"\0\0\x08[\x01-\x04]\0": f"an IDX file, as in MNIST. {_SAVE_ARRAYS}",
    rb"SQLite format 3\0": "an SQLite database. Export its table as CSV",
    rb"7z\xbc\xaf": f"a 7-Zip {_UNPACK}",
    rb"Rar!\x1a": f"a RAR {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`",
    rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ\0": (
        "compressed with gzip, bzip2 or xz. Read a tar archive with Folder(...) or "
        "WebDataset(...), and unpack any other file"
    ),
    COCO_START: "a COCO annotation file. Read it with COCO(...)",
    rb"\s*(<\?xml[^>]*>\s*)?<annotation": "a Pascal VOC annotation. Give its folder to VOC(...)",
    rb"(?i)\s*<([!?]|html|head|body|error)": (
        "HTML or XML, perhaps from a download that failed. Fetch it again"
    ),
}


def describe_file(head: bytes) -> str | None:
    """The end of the sentence "It is ...", with what to do about it. None for unknown content."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    return next((text for start, text in _KINDS.items() if re.match(start, head, re.DOTALL)), None)


def raise_if_other_kind(path: Path, roots: Roots, expected: str) -> None:
    """Call this once a file has turned out not to be what was `expected`, such as "a list file"."""
    try:
        description = describe_file(roots.read_head(path, _HEAD_BYTES))
    except OSError:
        return
    if description:
        raise SourceError(f"{str(path)!r} is not {expected}: it is {description}") from None
