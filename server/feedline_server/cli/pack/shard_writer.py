"""Writing shards to hidden temporary files, which are renamed once all of them are complete."""

import fcntl
import os
import re
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from feedline_loader.sources import Source
from feedline_loader.sources.files.names import display_name
from feedline_loader.sources.tfrecord import sidecar
from feedline_loader.sources.tfrecord.shards import looks_like_tfrecord
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import RecipeError, SourceError

_TEMPORARY_NAME = ".feedline-pack-{}.partial"


class ShardWriter:
    def __init__(self, folder: Path, name: str, shard_size: int) -> None:
        self.records = self.size = 0
        self.paths: list[Path] = []
        self.text_columns: tuple[str, ...] = ()
        self.sidecar_path = sidecar.sidecar_path(folder, name)
        self._folder, self._name, self._shard_size = folder, name, shard_size
        self._temporary_paths: list[Path] = []
        self._file: BinaryIO | None = None

    def add(self, record: bytes) -> None:
        if self._file is None or self._file.tell() + len(record) > self._shard_size:
            self._open_next_file()
        assert self._file is not None
        self._file.write(record)
        self.records += 1
        self.size += len(record)

    def publish(self, metadata: sidecar.Sidecar, replaced: list[Path]) -> None:
        """Write NAME.feedline.json, delete the old shards in `replaced`, rename the new files."""
        count = len(self._temporary_paths)
        names = (sidecar.shard_name(self._name, number, count) for number in range(count))
        self.paths = [self._folder / name for name in names]
        self._open_next_file().write(msgspec.json.format(msgspec.json.encode(metadata)) + b"\n")
        self._close_file()
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            # Delete first, so that even SIGKILL cannot leave a mixture of old and new shards.
            for path in replaced:
                path.unlink()
            self._temporary_paths.pop().replace(self.sidecar_path)
            for temporary, path in zip(self._temporary_paths, self.paths, strict=True):
                temporary.replace(path)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def clean_up(self) -> None:
        """Delete the temporary files of this run, and of any earlier run that was killed."""
        for path in self._folder.glob(_TEMPORARY_NAME.format("*")):
            path.unlink()
        if self._file is not None:
            self._file.close()

    def _open_next_file(self) -> BinaryIO:
        self._close_file()
        path = self._folder / _TEMPORARY_NAME.format(len(self._temporary_paths))
        self._temporary_paths.append(path)
        self._file = path.open("wb")
        return self._file

    def _close_file(self) -> None:
        if self._file is not None:
            with self._file as file:
                self._file = None
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def write_shards(
    folder: Path, name: str, shard_size: int, source: Source, overwrite: bool, beside: bool
) -> Iterator[ShardWriter]:
    """Lock `folder` and yield a writer. The shards are published only if the block succeeds."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise RecipeError(f"--name may hold letters, digits, '.', '_' and '-', but is {name!r}.")
    try:
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            _lock(folder, stack)
            replaced = _shards_to_replace(folder, name, source, overwrite, beside)
            shards = ShardWriter(folder, name, shard_size)
            shards.clean_up()
            stack.callback(shards.clean_up)
            yield shards
            classes = source.classes and tuple(map(display_name, source.classes))
            metadata = sidecar.Sidecar(
                sidecar.SIDECAR_VERSION,
                classes,
                source.num_classes,
                source.is_multi_hot,
                source.labels_are_sets,
                shards.text_columns,
            )
            shards.publish(metadata, replaced)
    except OSError as error:
        raise SourceError(
            f"Cannot write shards into {str(folder)!r}: {error.strerror}. "
            "Give a writable folder on a disk with enough free space."
        ) from None


def _lock(folder: Path, stack: ExitStack) -> None:
    handle = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, handle)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SourceError(f"Another pack is writing to {str(folder)!r}. Wait for it.") from None
    except OSError:
        pass  # Some network file systems cannot lock a folder.


def _shards_to_replace(
    folder: Path, name: str, source: Source, overwrite: bool, beside: bool
) -> list[Path]:
    """The existing shards called `name`. Raises if the folder needs --overwrite or --beside."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    same_name = [path for path in files if sidecar.shard_set_name(path) == name]
    others = (path for path in files if sidecar.shard_set_name(path) != name and path.is_file())
    if {path.resolve() for path in source.shard_paths()} & {path.resolve() for path in same_name}:
        raise SourceError("The shards would replace their own source. Pack into another folder.")
    if same_name and not overwrite:
        raise SourceError(
            f"{str(folder)!r} already holds shards named {name!r}. Pass --overwrite to replace "
            "them, or choose another folder."
        )
    other = next((path for path in others if looks_like_tfrecord(path, Roots(["/"]))), None)
    if other and not beside:
        raise SourceError(
            f"{str(folder)!r} holds other shards, such as {other.name!r}, and a folder is read as "
            "one data set. Choose another folder, or pass --beside and read each set with a glob."
        )
    return same_name
