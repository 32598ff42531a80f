"""The sidecar file that `feedline pack` writes beside its shards, to store the class names."""

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from feedline_loader.sources.shards.find import Shard
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError

SIDECAR_VERSION = 1

_SHARD_NAME = re.compile(r"(.+)-\d+-of-\d+\.tfrecord")


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Sidecar(_Versioned, frozen=True):
    classes: tuple[str, ...] | None = None
    num_classes: int | None = None
    has_flags: bool = False
    """Whether labels are multi-hot: one flag per class, which is 1 if the class is present."""
    has_sets: bool = False
    """Whether each label lists the numbers of the sample's classes."""
    text_columns: tuple[str, ...] = ()
    """The features that were text when they were packed. Records store them as UTF-8 bytes."""


def shard_name(name: str, number: int, count: int) -> str:
    return f"{name}-{number:05}-of-{count:05}.tfrecord"


def shard_set_name(shard: Path) -> str | None:
    """The `name` that `shard_name` was given, or None for any other file name."""
    match = _SHARD_NAME.fullmatch(shard.name)
    return match[1] if match else None


def sidecar_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.feedline.json"


def read_sidecars(shards: Iterable[Shard], roots: Roots) -> dict[Path, Sidecar]:
    sets = {(shard.path.parent, name) for shard in shards if (name := shard_set_name(shard.path))}
    paths = sorted(sidecar_path(folder, name) for folder, name in sets)
    return {path: sidecar for path in paths if (sidecar := _read(path, roots))}


def merge_classes(
    sidecars: dict[Path, Sidecar], given: tuple[str, ...] | None
) -> tuple[tuple[str, ...] | None, int | None]:
    """The class names and their count.

    Labels are never renumbered, so this raises if `given` or another sidecar numbers a sidecar's
    classes differently. `given` may still replace all the names with new ones.
    """
    by_path = {path: sidecar.classes for path, sidecar in sidecars.items() if sidecar.classes}
    classes = given or max(by_path.values(), key=len, default=None)
    if classes is None:
        counts = [sidecar.num_classes for sidecar in sidecars.values() if sidecar.num_classes]
        return None, max(counts, default=None)
    for path, stored in by_path.items():
        renames_all = given and len(given) >= len(stored) and not set(given) & set(stored)
        if classes[: len(stored)] != stored and not renames_all:
            raise SourceError(
                f"The classes in {str(path)!r} are not numbered as in "
                f"{'classes=' if given else 'the other shards'}, and labels are served as stored. "
                "Pack the data again with --set classes=..., in the order that you want"
            )
    return classes, len(classes)


def _read(path: Path, roots: Roots) -> Sidecar | None:
    try:
        with open(roots.open(path), encoding="utf-8-sig") as file:
            text = file.read()
        version = msgspec.json.decode(text, type=_Versioned).version
        if version > SIDECAR_VERSION:
            raise SourceError(
                f"{str(path)!r} has format version {version}, and this Feedline reads up to "
                f"{SIDECAR_VERSION}. Upgrade Feedline"
            )
        return msgspec.json.decode(text, type=Sidecar)
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise SourceError(
            f"{str(path)!r} should hold the shards' class names, but cannot be read ({error}). "
            "Restore it, or remove it and pass classes="
        ) from None
