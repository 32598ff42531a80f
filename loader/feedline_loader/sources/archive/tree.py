"""An archive's members as a tree of folders, as they would be if the archive were unpacked."""

import errno
import reprlib
import unicodedata
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from feedline_loader.sources.archive.members import MISSING, Archive, Kind
from feedline_loader.sources.archive.paths import ArchivePath
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.storage.roots import Listing
from feedline_protocol.errors import LimitError, SourceError
from feedline_protocol.keyed import Ids

_MAX_LINKS_FOLLOWED = 40
# Links to folders can multiply the paths in a tree without bound, so the work of a scan is limited.
_STEPS_PER_MEMBER = 100
_SPARE_STEPS = 1_000_000


@dataclass(eq=False)
class _Folder:
    parent: "_Folder | None"
    entries: dict[str, "_Folder | int | str"] = field(default_factory=dict)
    """A subfolder, a file's member number, or a symlink's target."""


class ArchiveTree:
    """A `Tree` for the folder that `path` names.

    If it names no folder, the top is the first level that has images or several folders. That
    skips the folder that was archived, which most archives start with.
    """

    def __init__(self, archive: Archive, path: ArchivePath) -> None:
        self._title, self._root = archive.title, _build(archive)
        self._steps_left = _SPARE_STEPS + _STEPS_PER_MEMBER * archive.index.count
        self._top, self.top = self._root, path.file
        while not (is_found := self._enter(path.folder)) and (only := self._only_folder()):
            self._enter(only)
        if path.folder and not is_found:
            raise SourceError(
                f"{self._title} has no folder {path.folder!r}. The folders in {str(self.top)!r} "
                f"are {reprlib.repr(sorted(self._visible_folders()))}. Only folders can be read "
                "inside an archive"
            )

    def listdir(self, folder: str) -> Listing:
        found, listing = self._find(self._top, folder), Listing([], [], [], [])
        if not isinstance(found, _Folder):
            raise FileNotFoundError(errno.ENOENT, "No such folder", str(self.top / folder))
        self._spend(len(found.entries))
        for name, entry in found.entries.items():
            target = self._find(found, name) if isinstance(entry, str) else entry
            (listing.folders if isinstance(target, _Folder) else listing.files).append(name)
            if target is None:
                listing.broken.append(name)
        return listing

    def identity(self, folder: str) -> Hashable:
        return self._find(self._top, folder)

    def members(self, paths: Iterable[str]) -> Ids:
        """The member number of the file at each path."""
        found = (self._find(self._top, path) for path in paths)
        return np.fromiter((n if isinstance(n, int) else MISSING for n in found), np.int64)

    def _enter(self, folder: str) -> bool:
        """Move the top to one of its folders. False if there is no such folder."""
        # macOS writes names in NFD, and typed text is in NFC.
        for name in (folder, *(unicodedata.normalize(form, folder) for form in ("NFC", "NFD"))):
            if name and isinstance(found := self._find(self._top, name), _Folder):
                self._top, self.top = found, self.top / name
                return True
        return False

    def _visible_folders(self) -> list[str]:
        return [name for name in self.listdir("").folders if not is_junk(name)]

    def _only_folder(self) -> str | None:
        folders = self._visible_folders()
        if len(folders) != 1 or not isinstance(self._top.entries[folders[0]], _Folder):
            return None
        has_images = any(is_image_name(n) and not is_junk(n) for n in self.listdir("").files)
        return None if has_images else folders[0]

    def _find(self, start: _Folder, path: str) -> _Folder | int | None:
        """What a path leads to. None if that is nothing, or is outside the archive."""
        found: _Folder | int | None = start
        pending, links = path.split("/")[::-1], 0
        self._spend(len(pending))
        while pending:
            if not isinstance(found, _Folder):
                return None
            name = pending.pop()
            if name in ("", ".", ".."):
                found = found.parent if name == ".." else found
            elif not isinstance(entry := found.entries.get(name), str):
                found = entry
            elif (links := links + 1) > _MAX_LINKS_FOLLOWED or entry[:1] in ("", "/"):
                return None
            else:
                pending += entry.split("/")[::-1]
                self._spend(entry.count("/") + 1)
        return found

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise LimitError(
                f"{self._title} has far more paths than members, because of links to folders or "
                "very deep folders. If you trust the file, unpack it and read the folder"
            )


def _build(archive: Archive) -> _Folder:
    """Of several members with one path, the last is kept."""
    root = _Folder(None)
    folders = {"": root}

    def folder_at(path: str) -> _Folder:
        folder = root
        for name in path.split("/"):
            if not isinstance(child := folder.entries.get(name), _Folder):
                child = folder.entries[name] = _Folder(folder)
            folder = child
        return folders.setdefault(path, folder)

    for number, (path, link, kind) in enumerate(archive.entries()):
        parent, _, name = (f"{path}/" if kind == Kind.FOLDER else path).rpartition("/")
        folder = folders.get(parent) or folder_at(parent)
        if name and not isinstance(folder.entries.get(name), _Folder):
            folder.entries[name] = link if kind == Kind.SYMLINK else number
    return root
