"""All access to users' files. Nothing outside a `--root` is ever opened, listed or stat'ed."""

import copy
import errno
import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from feedline_loader.storage.object_store.client import ObjectStoreClient
from feedline_loader.storage.object_store.folders import FolderView
from feedline_loader.storage.object_store.urls import BucketPath, ObjectUrl, as_path, is_url
from feedline_protocol.errors import AccessError

AnyPath = str | bytes | Path

# O_NONBLOCK stops a FIFO from waiting for a writer. Regular files ignore it.
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_WILDCARD = re.compile(r"[*?[]")


class Listing(NamedTuple):
    """The names in a folder, unsorted. A symlink is classified by its target."""

    folders: list[str]
    files: list[str]
    """Includes broken symlinks."""
    outside: list[str]
    """Symlinks that lead outside the roots. Nothing about their targets is revealed."""
    broken: list[str]
    """The broken symlinks among `files`."""


class Roots:
    """File system operations, confined to the folders and bucket prefixes given by `--root`.

    The root "/" also includes every bucket. A path outside the roots raises the same AccessError
    whether or not it exists, and a failure inside them raises the usual OSError. An object store
    that is down or denies access raises a FeedlineError.
    """

    def __init__(
        self, paths: Sequence[str | Path], client: ObjectStoreClient | None = None
    ) -> None:
        self.paths = tuple(
            BucketPath(str(ObjectUrl.parse(path))) if is_url(path) else Path(os.path.realpath(path))
            for path in paths
        )
        local = [path for path in self.paths if not is_url(path)]
        self.local_prefixes = tuple(os.fsencode(path).rstrip(b"/") + b"/" for path in local)
        """native/read/files.c checks paths against these too, and must follow the same rule."""
        self._unrestricted = b"/" in self.local_prefixes
        self._bucket_roots = [ObjectUrl.parse(path) for path in self.paths if is_url(path)]
        self._client = client or ObjectStoreClient()
        self._folders = FolderView(self._client)

    def snapshot(
        self, *trees: Path, progress: Callable[[int], None] = lambda count: None
    ) -> "Roots":
        """A copy that caches bucket listings, starting with one recursive listing of each tree."""
        roots = copy.copy(self)
        roots._folders = FolderView(self._client, cache_listings=True)
        for tree in filter(is_url, trees):
            roots._folders.prefetch_tree(self._checked_url(tree), progress)
        return roots

    def resolve(self, path: AnyPath) -> Path:
        """The real path, which need not exist."""
        if is_url(path):
            return BucketPath(str(self._checked_url(path)))
        name = os.fsencode(path)
        if b"\0" in name:
            raise AccessError(f"{os.fsdecode(name)!r} is not a path: it holds a NUL character")
        real = os.path.realpath(name)
        self._check_inside(real, name)
        return Path(os.fsdecode(real))

    def open(self, path: AnyPath) -> int:
        """A read-only descriptor of a regular file or a downloaded object. The caller closes it."""
        if is_url(path):
            return self._client.download(self._object_url(path))
        return self.open_local(path)[0]

    def open_local(self, path: AnyPath) -> tuple[int, os.stat_result]:
        """Like `open`, for local files only. Also returns the file's status."""
        fd = os.open(path, _READ_FLAGS) if self._unrestricted else self._open_path_fd(path)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                if stat.S_ISDIR(status.st_mode):
                    raise OSError(errno.EISDIR, "Is a folder, not a file", os.fsdecode(path))
                raise OSError(errno.EINVAL, "Not a regular file", os.fsdecode(path))
        except OSError:
            os.close(fd)
            raise
        return (fd if self._unrestricted else _reopen(fd, _READ_FLAGS, path)), status

    def read_head(self, path: AnyPath, size: int) -> bytes:
        if is_url(path):
            return self._client.read_head(self._object_url(path), size)
        with open(self.open(path), "rb", buffering=0) as file:
            return file.read(size)

    def read_object(self, url: AnyPath, max_bytes: int) -> bytes | int:
        """An object's content, or only its size if it is larger than `max_bytes`."""
        return self._client.read(self._object_url(url), max_bytes)

    def read_object_range(self, url: AnyPath, start: int, end: int, mtime_ns: int) -> bytes:
        """Raises OSError if the object has changed since `stat` returned `mtime_ns`."""
        return self._client.read_range(self._object_url(url), start, end, mtime_ns)

    def file_size(self, path: AnyPath) -> int:
        """The size in bytes, or -1 if the path is not a regular file."""
        if is_url(path):
            return self._folders.file_info(self._object_url(path)).size
        status = self.stat(path)
        return status.st_size if stat.S_ISREG(status.st_mode) else -1

    def exists(self, path: AnyPath) -> bool:
        return self._mode_or_zero(path) != 0

    def is_folder(self, path: AnyPath) -> bool:
        return stat.S_ISDIR(self._mode_or_zero(path))

    def stat(self, path: AnyPath) -> os.stat_result:
        if is_url(path):
            url = self._checked_url(path)
            return self._folders.stat(url, may_be_file=self._may_be_object(url))
        if self._unrestricted:
            return os.stat(path)
        fd = self._open_path_fd(path)
        try:
            return os.fstat(fd)
        finally:
            os.close(fd)

    def listdir(self, path: AnyPath) -> Listing:
        if is_url(path):
            found = self._folders.listdir(self._checked_url(path))
            return Listing(list(found.folders), list(found.files), [], [])
        flags = os.O_RDONLY | os.O_DIRECTORY
        if self._unrestricted:
            fd = os.open(path, flags)
        else:
            fd = _reopen(self._open_path_fd(path), flags, path)
        folder, listing = os.fsdecode(path), Listing([], [], [], [])
        try:
            with os.scandir(fd) as entries:
                for entry in entries:
                    try:
                        if entry.is_symlink():
                            is_folder = stat.S_ISDIR(self.stat(f"{folder}/{entry.name}").st_mode)
                        else:
                            is_folder = entry.is_dir()
                        (listing.folders if is_folder else listing.files).append(entry.name)
                    except AccessError:
                        listing.outside.append(entry.name)
                    except OSError:
                        listing.files.append(entry.name)
                        listing.broken.append(entry.name)
        finally:
            os.close(fd)
        return listing

    def glob(self, pattern: str | Path) -> list[Path]:
        """The sorted matches of a shell pattern, which may use `**`. Symlinks are not resolved.

        A match that leads outside the roots raises AccessError, so no data is silently dropped.
        """
        absolute = as_path(pattern).absolute()
        parts = absolute.parts
        literal = next((i for i, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        top = type(absolute)(*parts[:literal])
        roots = self.snapshot(top) if "**" in parts else self
        return sorted(set(roots._glob(top, parts[literal:], frozenset())), key=str)

    def access_error(self, path: AnyPath) -> AccessError:
        return AccessError(
            f"{os.fsdecode(path)!r} leads outside the folders that this server may read "
            f"({', '.join(map(str, self.paths))}). Move the data there, or add its folder "
            "with another --root"
        )

    def _glob(self, path: Path, parts: Sequence[str], ancestors: frozenset[Path]) -> Iterator[Path]:
        real = self.resolve(path)
        if not parts:
            if self.exists(real) if is_url(real) else os.path.lexists(real):
                yield path
            return
        part, rest = parts[0], parts[1:]
        if not _WILDCARD.search(part):
            yield from self._glob(path / part, rest, ancestors)
            return
        if part == "**":
            if real in ancestors:  # A symlink loop.
                return
            ancestors |= {real}
            yield from self._glob(path, rest or ["*"], ancestors)
            rest = parts
        try:
            listing = self.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        names = listing.folders + listing.outside + ([] if rest else listing.files)
        for name in fnmatch.filter(names, part):
            if part.startswith(".") or not name.startswith("."):
                yield from self._glob(path / name, rest, ancestors)

    def _mode_or_zero(self, path: AnyPath) -> int:
        try:
            return self.stat(self.resolve(path)).st_mode
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return 0
            raise

    def _checked_url(self, path: AnyPath) -> ObjectUrl:
        url = ObjectUrl.parse(path)
        if self._unrestricted or url in self._bucket_roots or self._may_be_object(url):
            return url
        raise self.access_error(path)

    def _may_be_object(self, url: ObjectUrl) -> bool:
        """Whether the URL may be read as an object rather than only listed as a folder.

        False for a root itself: the object `data` is not inside the prefix `data/`.
        """
        inside = self._unrestricted or any(root.contains(url) for root in self._bucket_roots)
        return inside and bool(url.key)

    def _object_url(self, path: AnyPath) -> ObjectUrl:
        if not self._may_be_object(url := self._checked_url(path)):
            raise OSError(errno.EISDIR, "Is a folder, not a file", os.fsdecode(path))
        return url

    def _open_path_fd(self, path: AnyPath) -> int:
        """An O_PATH descriptor, which identifies a file inside the roots without opening it.

        The roots check uses the descriptor's own location, so a swapped symlink cannot defeat it.
        """
        name = os.fsencode(path)
        # Resolve ".." here. Given "outside/x/../../root/a", the kernel would fail only if x is
        # missing, which would reveal whether a path outside the roots exists.
        target = self.resolve(name) if b"/.." in name else name
        try:
            fd = os.open(target, os.O_PATH)
        except OSError:
            self.resolve(name)  # Outside the roots, raise AccessError instead.
            raise
        try:
            self._check_inside(os.readlink(b"/proc/self/fd/%d" % fd), name)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _check_inside(self, real: bytes, requested: bytes) -> None:
        if not (real + b"/").startswith(self.local_prefixes):
            raise self.access_error(requested)


def _reopen(path_fd: int, flags: int, path: AnyPath) -> int:
    """Close an O_PATH descriptor and return a readable descriptor of the same file."""
    try:
        return os.open(b"/proc/self/fd/%d" % path_fd, flags)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fsdecode(path)) from None
    finally:
        os.close(path_fd)
