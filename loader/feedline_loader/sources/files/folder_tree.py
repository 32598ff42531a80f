"""The tree of folders that `Folder` scans: on a disk, in a bucket, or inside an archive."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Protocol

from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.storage.roots import Listing, Roots
from feedline_loader.storage.versions import MISSING, FileVersion, version_before_reading


class Tree(Protocol):
    """Paths are relative to `top`, whose own path is ""."""

    top: Path

    def listdir(self, folder: str) -> Listing:
        """Raises FileNotFoundError if there is no such folder."""

    def identity(self, folder: str) -> Hashable:
        """Equal for all paths that lead to one folder."""


class StorageTree:
    """A folder on a disk or in a bucket. Records in `versions` what an index depends on."""

    def __init__(self, top: Path, roots: Roots, versions: dict[bytes, FileVersion]) -> None:
        self.top, self._roots, self._versions = top, roots, versions

    def listdir(self, folder: str) -> Listing:
        path = self.top / folder
        try:
            self._versions[os.fsencode(path)] = version_before_reading(self._roots, path)
            listing = self._roots.listdir(path)
        except FileNotFoundError:
            self._versions[os.fsencode(path)] = MISSING
            raise
        for name in listing.broken:
            # Record the link as missing, so that the index is rebuilt when its target appears.
            # The folder's own version (its inode, size and times) would not show that change.
            if not (is_junk(name) or is_image_name(name)):
                self._versions[os.fsencode(path / name)] = MISSING
        return listing

    def identity(self, folder: str) -> Hashable:
        status = self._roots.stat(self.top / folder)
        return status.st_dev, status.st_ino
