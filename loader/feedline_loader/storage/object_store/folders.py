"""Presents a bucket's flat keys as folders and files."""

import logging
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from feedline_loader.storage.object_store.client import ObjectStoreClient, not_found_error
from feedline_loader.storage.object_store.driver import ObjectInfo, hash_to_int
from feedline_loader.storage.object_store.urls import ObjectUrl
from feedline_protocol.errors import SourceError

_INVALID_NAMES = {"", ".", ".."}

_log = logging.getLogger(__name__)


@dataclass
class BucketFolder:
    folders: set[str] = field(default_factory=set)
    files: dict[str, ObjectInfo] = field(default_factory=dict)

    @cached_property
    def names_hash(self) -> int:
        return hash_to_int("/".join([*sorted(self.folders), "", *sorted(self.files)]))


class FolderView:
    """`listdir` and `stat` for object stores, answered from cached listings where possible."""

    def __init__(self, client: ObjectStoreClient, *, cache_listings: bool = False) -> None:
        self._client, self._cache_listings = client, cache_listings
        self._cached: dict[ObjectUrl, BucketFolder] = {}
        self._cached_trees: list[ObjectUrl] = []

    def prefetch_tree(self, top: ObjectUrl, progress: Callable[[int], None]) -> None:
        """Cache every folder under `top` from one recursive listing."""
        self._cached |= self._list(top, recursive=True, progress=progress)
        if top in self._cached:
            self._cached_trees.append(top)

    def listdir(self, url: ObjectUrl) -> BucketFolder:
        if url in self._cached:
            return self._cached[url]
        in_cached_tree = any(top.contains(url) for top in self._cached_trees)
        folder = None if in_cached_tree else self._list(url, recursive=False).get(url)
        if folder is None:
            raise not_found_error(url)
        if self._cache_listings:
            self._cached[url] = folder
        return folder

    def file_info(self, url: ObjectUrl) -> ObjectInfo:
        parent, name = self._cached_parent(url)
        if parent is None:
            return self._client.head(url)
        if name not in parent.files:
            raise not_found_error(url)
        return parent.files[name]

    def stat(self, url: ObjectUrl, *, may_be_file: bool) -> os.stat_result:
        """`st_mtime_ns` is a hash of the object's version, or of a cached folder's names."""
        try:
            if self._is_folder(url):
                folder = self._cached.get(url)
                return _stat_result(url, stat.S_IFDIR, 0, folder.names_hash if folder else 0)
        except SourceError:
            # A public bucket may allow reading objects but not listing them.
            if not may_be_file:
                raise
        if not may_be_file:
            raise not_found_error(url)
        size, version, _ = self.file_info(url)
        return _stat_result(url, stat.S_IFREG, size, hash_to_int(version))

    def _is_folder(self, url: ObjectUrl) -> bool:
        if url in self._cached:
            return True
        parent, name = self._cached_parent(url)
        if parent is not None:
            return name in parent.folders
        return any(page.objects for page in self._client.list_pages(url, recursive=True, size=1))

    def _cached_parent(self, url: ObjectUrl) -> tuple[BucketFolder | None, str]:
        key, _, name = url.key.rpartition("/")
        return self._cached.get(url._replace(key=key)), name

    def _list(
        self, top: ObjectUrl, *, recursive: bool, progress: Callable[[int], None] = lambda _: None
    ) -> dict[ObjectUrl, BucketFolder]:
        found: dict[str, BucketFolder] = {}

        def ensure_folder(key: str) -> BucketFolder:
            if key not in found:
                found[key] = BucketFolder()
                if key != top.key:
                    parent, _, name = key.rpartition("/")
                    ensure_folder(parent).folders.add(name)
            return found[key]

        count, invalid = 0, []
        for page in self._client.list_pages(top, recursive=recursive):
            for key, info in [*page.objects, *((key, ObjectInfo(0, "")) for key in page.prefixes)]:
                if not _INVALID_NAMES.isdisjoint(key.removesuffix("/").split("/")):
                    invalid.append(key)
                    continue
                parent, _, name = key.rpartition("/")
                folder = ensure_folder(parent)
                # A key that ends in a slash represents a folder, which may be empty.
                if name:
                    folder.files[name] = info
            progress(count := count + len(page.objects))
        if invalid:
            message = "In %r, %d keys such as %r are left out because they are not valid file paths"
            _log.warning(message, str(top), len(invalid), invalid[0])
        for folder in found.values():
            # Some tools represent a folder by an empty object of the same name.
            for name in folder.folders:
                folder.files.pop(name, None)
        return {top._replace(key=key): folder for key, folder in found.items()}


def _stat_result(url: ObjectUrl, mode: int, size: int, mtime_ns: int) -> os.stat_result:
    fields = (mode, hash_to_int(str(url)), 0, 1, 0, 0, size, 0, 0, 0)
    return os.stat_result(fields, {"st_mtime_ns": mtime_ns, "st_ctime_ns": 0})
