"""Groups a tar's members into samples, and tells a WebDataset shard from other archives."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from feedline_loader.sources.files.names import display_name, is_image_name, is_junk
from feedline_loader.sources.shards import compression
from feedline_loader.sources.shards.index import Damage
from feedline_loader.sources.shards.tar import TAR, Member, TarListing, is_header
from feedline_loader.sources.webdataset.values import is_binary
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError

WEBDATASET = dataclasses.replace(TAR, name="WebDataset", is_scanned_whole=True)

# Members that are not data: WebDataset's own `__name__` entries, and what macOS adds to archives.
_METADATA = re.compile(rb"__[^/]*__(/|$)|(\./)?__MACOSX/")
_PROBED_BYTES = 8 << 20
_PROBED_MEMBERS = 64


class Sample(NamedTuple):
    key: bytes
    start: int
    header_end: int
    """The first member's headers, which hold the key, are between `start` and this offset."""
    members: dict[bytes, Member]
    """By extension, in the order in which they are stored."""


def split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """The key, and the extension after the file name's first dot. None if it is not data."""
    dot = name.find(b".", start := name.rfind(b"/") + 1)
    if dot <= start or _METADATA.match(name):
        return None
    return name[:dot], name[dot + 1 :].lower()


class ShardSamples:
    """The samples of one shard, in the order of their first members."""

    def __init__(self, listing: TarListing, path: Path) -> None:
        self._path = path
        self.unreadable = 0
        """The number of members that are symbolic links or sparse files."""
        self.samples: list[Sample] = []
        latest: dict[bytes, Sample] = {}
        sample = None
        for adjacent in self._adjacent_members(listing):
            # `tar` stores a folder unsorted, so a sample's members need not be next to each other.
            sample = latest.get(adjacent.key)
            if sample and sample.members.keys().isdisjoint(adjacent.members):
                sample.members.update(adjacent.members)
            else:
                latest[adjacent.key] = sample = adjacent
                self.samples.append(sample)
        if sample and listing.damage is not Damage.NONE and self._may_be_cut(sample, listing):
            self.samples.remove(sample)

    def _adjacent_members(self, listing: TarListing) -> Iterator[Sample]:
        files: dict[bytes, Member] = {}
        sample = None
        for entry in listing:
            member = entry
            if entry.kind == "hardlink" and (target := files.get(entry.link)):
                member = target._replace(name=entry.name)
            if member.kind == "file":
                files[member.name] = member
            if not (parts := split_name(member.name)):
                continue
            if member.kind != "file":
                self.unreadable += 1
                continue
            key, extension = parts
            if sample is None or sample.key != key:
                if sample:
                    yield sample
                sample = Sample(key, entry.start, entry.offset, {})
            elif extension in sample.members:
                raise SourceError(
                    f"The shard {str(self._path)!r} has {display_name(member.name)!r} twice in "
                    "one sample. Write it again with a different key for each sample"
                )
            sample.members[extension] = member
        if sample:
            yield sample

    def _may_be_cut(self, last: Sample, listing: TarListing) -> bool:
        """Whether the damage may have taken members of the last sample before it."""
        if listing.cut_member and (parts := split_name(listing.cut_member)):
            return parts[0] == last.key
        others = (sample for sample in self.samples if sample is not last)
        return not any(other.members.keys() == last.members.keys() for other in others)


def looks_like_webdataset(path: Path, roots: Roots) -> bool:
    """Whether a file is a tar whose first members are samples rather than class folders."""
    if not TAR.matches(path, roots):
        return False
    try:
        head = roots.read_head(path, _PROBED_BYTES)
    except OSError:
        return False
    if not is_header(head):
        head = compression.unpack_head(head, _PROBED_BYTES) or b""
    listing = TarListing(lambda size, offset: head[offset : offset + size], len(head))
    names = [member.name for member in itertools.islice(listing, _PROBED_MEMBERS)]
    return are_sample_names([*names, *filter(None, [listing.cut_member])])


def are_sample_names(names: Iterable[bytes]) -> bool:
    """True if the images' folders hold labels or captions, or if there are no folders."""
    extensions: dict[bytes, list[str]] = {}
    for name in names:
        if (parts := split_name(name)) and not is_junk(display_name(name.rpartition(b"/")[2])):
            key = parts[0].removeprefix(b"./")
            extensions.setdefault(key, []).append("." + display_name(parts[1]))
    images = [key for key, found in extensions.items() if any(map(is_image_name, found))]
    # A README among bare images would be a sample without an image, and `Folder` ignores it.
    if len(images) in (0, len(extensions)) and not any(b"/" in key for key in extensions):
        return True
    # `tar` stores a folder unsorted, so the labels among the first members may be other images'.
    folders = set(map(posixpath.dirname, images))
    beside = (found for key, found in extensions.items() if posixpath.dirname(key) in folders)
    return 2 * sum(map(_has_annotation, beside)) > len(images)


def _has_annotation(extensions: list[str]) -> bool:
    """Whether a key has a label, a caption, or an image and a further image such as `.seg.png`."""
    dots = {extension.count(".") for extension in extensions}
    return not all(map(is_binary, extensions)) or (1 in dots and len(dots) > 1)
