"""Recognizes archives of folders, and paths such as `photos.zip/train` that lead into them."""

from pathlib import Path
from typing import NamedTuple

from feedline_loader.sources.archive.zip import ZIP
from feedline_loader.sources.shards.tar import TAR
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import AccessError

_OTHER_ZIP_FILES = (".npz", ".xlsx", ".ods", ".docx", ".pt", ".pth", ".ckpt")


class ArchivePath(NamedTuple):
    file: Path
    folder: str
    """The path within the archive, or "" if none was given."""


def split_archive_path(path: Path, roots: Roots) -> ArchivePath | None:
    """None unless the path is an archive, or leads into one."""
    for file in (path, *path.parents):
        # Each look at a bucket costs a request, so there the name must say that it is an archive.
        is_named = ZIP.file_name.search(file.name) or TAR.file_name.search(file.name)
        if is_url(path) and not is_named:
            continue
        try:
            if roots.is_folder(file):
                break
        except AccessError:  # Opening the path as a folder reports it, if the path is outside too.
            break
        if roots.exists(file) and is_archive(file, roots):
            return ArchivePath(file, "/".join(path.parts[len(file.parts) :]))
    return None


def is_archive(path: Path, roots: Roots) -> bool:
    """Whether a file is a zip or tar archive. Spreadsheets and the like are zip files too."""
    if ZIP.file_name.search(path.name) or TAR.matches(path, roots):
        return True
    return ZIP.matches(path, roots) and not path.name.lower().endswith(_OTHER_ZIP_FILES)
