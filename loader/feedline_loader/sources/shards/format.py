"""Recognizes the files of a format, and says what a file is if it has another format."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from feedline_loader.sources.file_kinds import describe_file
from feedline_loader.sources.shards import compression
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError

HEAD_BYTES = 4096
"""How much of a file is needed to detect its format."""


@dataclass(frozen=True)
class ShardFormat:
    name: str
    file_name: re.Pattern[str]
    """Searched for in a file's name. A file with such a name is a shard, whatever it holds."""
    has_signature: Callable[[bytes], bool]
    """Whether a file's first bytes, at least `signature_bytes` if it has so many, are a shard's."""
    signature_bytes: int
    signature: str
    """What a shard starts with, for messages."""
    may_be_empty: Callable[[bytes], bool] = lambda head: not head
    """Whether a file without the signature may be a shard that is empty or was cut short."""
    may_be_compressed: bool = True
    has_checksums: bool = False
    """Whether the reader verifies each sample, so that it notices a damaged unpacked copy."""
    is_scanned_whole: bool = False
    """Whether a scan reads all over a shard, so that a shard in a bucket is downloaded first."""
    member_sizes: Callable[[Iterator[bytes]], Iterable[tuple[bytes, int]]] = lambda pieces: ()
    """Given a shard's content in pieces, yields each member's name and size before its content."""
    unit: str = "sample"

    def matches(self, path: Path, roots: Roots) -> bool:
        """Whether a file is named like a shard, or starts like one, compressed or not."""
        if self.file_name.search(path.name) and not path.name.startswith("._"):
            return True
        try:
            head = roots.read_head(path, HEAD_BYTES)
        except OSError:
            return False
        return self.has_signature(self.unpack_head(head) or head)

    def unpack_head(self, head: bytes) -> bytes | None:
        """The first bytes of a compressed shard's content, or None if it is not compressed."""
        if not self.may_be_compressed or self.has_signature(head):
            return None
        return compression.unpack_head(head, self.signature_bytes)

    def check(self, path: Path, head: bytes, *, compressed: bool = False) -> None:
        """Raise if the file has another format, with a message that says what it is instead."""
        if self.has_signature(head) or self.may_be_empty(head):
            return
        description = (
            describe_file(head)
            or f"something that does not start with {self.signature}. Check the path"
        )
        prefix = "compressed, and holds " if compressed else ""
        raise SourceError(f"{str(path)!r} is not a {self.name} file: it is {prefix}{description}")
