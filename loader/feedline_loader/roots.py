"""The one gate to users' files. Nothing outside the roots is opened, listed or described."""

import errno
import fnmatch
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from feedline_protocol.errors import AccessError

AnyPath = str | bytes | Path

# With O_NONBLOCK a FIFO does not wait for a writer. Regular files ignore it.
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_WILDCARD = re.compile(r"[*?[]")


@dataclass
class Listing:
    """The names in a folder, in no order. A link counts as what it leads to."""

    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """Broken links too."""
    outside: list[str] = field(default_factory=list)
    """Links that leave the roots, of which nothing more is told."""


class Roots:
    """A path outside the roots is an AccessError, the same whether or not anything is there.

    Inside them, a failure is the usual OSError.
    """

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.paths = tuple(Path(os.path.realpath(path)) for path in paths)
        self._prefixes = tuple(os.fsencode(path).rstrip(b"/") + b"/" for path in self.paths)
        self._everything = b"/" in self._prefixes

    def resolve(self, path: AnyPath) -> Path:
        """The real path, which need not exist."""
        name = os.fsencode(path)
        if b"\0" in name:
            raise AccessError(f"{os.fsdecode(name)!r} is not a path: it holds a NUL character")
        real = os.path.realpath(name)
        self._check(real, name)
        return Path(os.fsdecode(real))

    def open(self, path: AnyPath) -> int:
        """A read-only descriptor of a regular file, for the caller to close."""
        return self.open_with_status(path)[0]

    def open_with_status(self, path: AnyPath) -> tuple[int, os.stat_result]:
        handle = os.open(path, _READ) if self._everything else self._locate(path)
        try:
            status = os.fstat(handle)
            if not stat.S_ISREG(status.st_mode):
                if stat.S_ISDIR(status.st_mode):
                    raise OSError(errno.EISDIR, "Is a folder, not a file", os.fsdecode(path))
                raise OSError(errno.EINVAL, "Not a regular file", os.fsdecode(path))
        except OSError:
            os.close(handle)
            raise
        return (handle if self._everything else _reopen(handle, _READ, path)), status

    def stat(self, path: AnyPath) -> os.stat_result:
        if self._everything:
            return os.stat(path)
        handle = self._locate(path)
        try:
            return os.fstat(handle)
        finally:
            os.close(handle)

    def listdir(self, path: AnyPath) -> Listing:
        flags = os.O_RDONLY | os.O_DIRECTORY
        if self._everything:
            handle = os.open(path, flags)
        else:
            handle = _reopen(self._locate(path), flags, path)
        folder = os.fsdecode(path)
        listing = Listing()
        try:
            with os.scandir(handle) as entries:
                for entry in entries:
                    try:
                        if entry.is_symlink():
                            is_folder = stat.S_ISDIR(self.stat(f"{folder}/{entry.name}").st_mode)
                        else:
                            is_folder = entry.is_dir()
                    except AccessError:
                        listing.outside.append(entry.name)
                    except OSError:
                        listing.files.append(entry.name)
                    else:
                        (listing.folders if is_folder else listing.files).append(entry.name)
        finally:
            os.close(handle)
        return listing

    def glob(self, pattern: str | Path) -> list[Path]:
        """The sorted matches of a shell pattern, `**` included, with links left as they are named.

        A matching link that leaves the roots is an AccessError, so that no data goes missing
        unnoticed.
        """
        parts = Path(pattern).absolute().parts
        fixed = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        return sorted(set(self._matches(Path(*parts[:fixed]), parts[fixed:], frozenset())), key=str)

    def refusal(self, path: AnyPath) -> AccessError:
        return AccessError(
            f"{os.fsdecode(path)!r} leads outside the folders that this server may read "
            f"({', '.join(map(str, self.paths))}). Move the data there, or add its folder "
            "with another --root"
        )

    def _matches(self, path: Path, parts: Sequence[str], above: frozenset[Path]) -> Iterator[Path]:
        real = self.resolve(path)
        if not parts:
            if os.path.lexists(real):
                yield path
            return
        part, rest = parts[0], parts[1:]
        if not _WILDCARD.search(part):
            yield from self._matches(path / part, rest, above)
            return
        if part == "**":
            if real in above:
                return
            above |= {real}
            yield from self._matches(path, rest or ["*"], above)
            rest = parts
        try:
            listing = self.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        names = listing.folders + listing.outside + ([] if rest else listing.files)
        for name in fnmatch.filter(names, part):
            if part.startswith(".") or not name.startswith("."):
                yield from self._matches(path / name, rest, above)

    def _locate(self, path: AnyPath) -> int:
        """A handle that names a file without opening it.

        The kernel says where the handle itself lies, so no link can be swapped in after the check.
        """
        name = os.fsencode(path)
        # Left to the kernel, "outside/x/../../root/a" would tell whether x exists.
        direct = self.resolve(name) if b"/.." in name else name
        try:
            handle = os.open(direct, os.O_PATH)
        except OSError:
            self.resolve(name)
            raise
        try:
            self._check(os.readlink(b"/proc/self/fd/%d" % handle), name)
        except BaseException:
            os.close(handle)
            raise
        return handle

    def _check(self, real: bytes, asked: bytes) -> None:
        if not (real + b"/").startswith(self._prefixes):
            raise self.refusal(asked)


def _reopen(handle: int, flags: int, path: AnyPath) -> int:
    """Trade a handle for an open descriptor of the very same file."""
    try:
        return os.open(b"/proc/self/fd/%d" % handle, flags)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fsdecode(path)) from None
    finally:
        os.close(handle)
