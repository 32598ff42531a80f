"""Adds retries, concurrency and the disk cache to the object store drivers."""

import contextlib
import errno
import gzip
import io
import os
import pkgutil
import random
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar, cast

from feedline_loader.storage.cache_files import temporary_file
from feedline_loader.storage.object_store.disk_cache import DiskCache
from feedline_loader.storage.object_store.driver import (
    MAX_CONCURRENT_REQUESTS,
    SOCKET_TIMEOUT_SECONDS,
    CredentialsError,
    Driver,
    GetRequest,
    GetResponse,
    ListPage,
    ObjectInfo,
    PermanentError,
    TransientError,
    hash_to_int,
)
from feedline_loader.storage.object_store.urls import ObjectUrl
from feedline_loader.threads import StoragePool
from feedline_protocol.errors import MissingExtraError, ServerError, SourceError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Imported on first use, because each driver needs an optional extra.
_DRIVERS = {"s3": "s3:S3Driver", "gs": "gs:GoogleStorageDriver"}
_MAX_KEY_BYTES = 1024
_DOWNLOAD_CHUNK_BYTES = 8 << 20
_MAX_CONCURRENT_CHUNKS = 16
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 5.0
# A gzip-encoded object is held in memory while it is decompressed.
_MAX_ENCODED_BYTES = 1 << 30
# Denied requests can be routine, as in a bucket that may be read but not listed, and a search for
# credentials can take seconds.
_MIN_SECONDS_BETWEEN_SEARCHES = 30.0
_ENCODING_ADVICE = "Upload it again without `Content-Encoding: gzip`"

_pool = StoragePool("bucket", MAX_CONCURRENT_REQUESTS)


def map_concurrently(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` must not call `map_concurrently`, or the shared thread pool can deadlock."""
    return list((map if len(items) == 1 else _pool.map)(function, items))


def driver_for(scheme: str) -> type[Driver]:
    try:
        return cast(type[Driver], pkgutil.resolve_name(f"{__package__}.{_DRIVERS[scheme]}"))
    except ImportError as error:
        raise MissingExtraError.for_feature(f"Reading from {scheme}://", scheme) from error


class ObjectStoreClient:
    """Reads from object stores, with retries.

    Callers treat an OSError as a bad sample, so it is raised only for a problem with one object. An
    outage raises ServerError.
    """

    def __init__(
        self, cache_dir: Path | None = None, cache_bytes: int = 0, retry_seconds: float = 60.0
    ) -> None:
        self._temp_dir = cache_dir
        self._cache = DiskCache(cache_dir, cache_bytes) if cache_dir and cache_bytes else None
        self._retry_seconds = retry_seconds
        self._drivers: dict[str, Driver] = {}
        self._connected_at: dict[str, float] = {}
        self._connect_locks = {scheme: threading.Lock() for scheme in _DRIVERS}

    def head(self, url: ObjectUrl) -> ObjectInfo:
        return self._retry(url, lambda driver: driver.head(url))

    def list_pages(
        self, url: ObjectUrl, *, recursive: bool, size: int = 1000
    ) -> Iterator[ListPage]:
        token: str | None = None

        def next_page(driver: Driver) -> ListPage:
            return driver.list(url, recursive, size, token)

        while True:
            yield (page := self._retry(url, next_page))
            if not (token := page.next_token):
                return

    def read(self, url: ObjectUrl, max_bytes: int) -> bytes | int:
        """The object's current content, or only its size if it is larger than `max_bytes`."""
        version, cached = (self._cache and self._cache.get(str(url))) or ("", b"")
        info, data = self._get(url, GetRequest(max_bytes=max_bytes, cached_version=version))
        if data is None and version and info.version == version:
            return cached if len(cached) <= max_bytes else len(cached)
        if data is None:
            return info.size
        if info.is_gzip_encoded:
            with _decompressed(url, GetResponse(info, data)) as file:
                if len(data := file.read(max_bytes + 1)) > max_bytes:
                    return file.seek(0, os.SEEK_END)
        if self._cache and info.version:
            self._cache.put(str(url), info.version, data)
        return data

    def read_range(self, url: ObjectUrl, start: int, end: int, version_hash: int) -> bytes:
        """`version_hash` is `hash_to_int` of the object version that the caller expects.

        Raises OSError if the range is not cached and the object now has another version.
        """
        cache_key = f"{url}\0{version_hash} {start} {end}"
        if self._cache and (cached := self._cache.get(cache_key)):
            return cached[1]
        data = self._get_range(url, start, end, version_hash)
        if self._cache:
            self._cache.put(cache_key, "", data)
        return data

    def read_head(self, url: ObjectUrl, size: int) -> bytes:
        info, data = self._get(url, GetRequest((0, size), max_bytes=size))
        if info.is_gzip_encoded:
            with _decompressed(url, self._get_encoded(url)) as file:
                return file.read(size)
        return data or b""

    def download(self, url: ObjectUrl) -> int:
        """The descriptor of a temporary copy, which is deleted when the descriptor is closed."""
        size, version, is_gzip_encoded = self.head(url)
        starts = range(0, size, _DOWNLOAD_CHUNK_BYTES)

        def get_chunk(start: int) -> bytes:
            end = min(start + _DOWNLOAD_CHUNK_BYTES, size)
            return self._get_range(url, start, end, hash_to_int(version))

        def write(file: IO[bytes]) -> None:
            if is_gzip_encoded:
                with _decompressed(url, self._get_encoded(url)) as content:
                    shutil.copyfileobj(content, file)
                return
            for i in range(0, len(starts), _MAX_CONCURRENT_CHUNKS):
                file.writelines(map_concurrently(get_chunk, starts[i : i + _MAX_CONCURRENT_CHUNKS]))

        try:
            return temporary_file(write, self._temp_dir)
        except OSError as error:
            if error.filename == str(url):
                raise
        # The cache folder is missing, full or read-only.
        return temporary_file(write)

    def _get_range(self, url: ObjectUrl, start: int, end: int, version_hash: int) -> bytes:
        info, data = self._get(url, GetRequest((start, end), max_bytes=end - start))
        if hash_to_int(info.version) != version_hash:
            raise OSError(errno.ESTALE, "The object changed while it was being read", str(url))
        if info.is_gzip_encoded:
            raise SourceError(
                f"{str(url)!r} is read in parts, which its encoding prevents. {_ENCODING_ADVICE}"
            )
        if data is None or len(data) != end - start:
            raise SourceError(
                f"The object store did not send the requested byte range of {str(url)!r}. "
                "Use an object store that supports ranged reads"
            )
        return data

    def _get_encoded(self, url: ObjectUrl) -> GetResponse:
        return self._get(url, GetRequest(max_bytes=_MAX_ENCODED_BYTES))

    def _get(self, url: ObjectUrl, request: GetRequest) -> GetResponse:
        return self._retry(url, lambda driver: driver.get(url, request))

    def _retry(self, url: ObjectUrl, send: Callable[[Driver], Result]) -> Result:
        deadline, backoff, has_reconnected = None, _MIN_BACKOFF_SECONDS, False
        while True:
            driver = None
            try:
                if len(url.key.encode()) > _MAX_KEY_BYTES:
                    raise FileNotFoundError
                driver = self._drivers.get(url.scheme) or self._connect(url.scheme)
                return send(driver)
            except (FileNotFoundError, UnicodeEncodeError):
                raise not_found_error(url) from None
            except PermanentError as error:
                if driver and not has_reconnected and self._disconnect(url.scheme, driver, error):
                    has_reconnected = True
                    continue
                raise SourceError(
                    f"{str(url)!r} cannot be read: {error}. Check that the server has "
                    "credentials that allow listing the bucket and getting its objects"
                ) from error
            except TransientError as error:
                deadline = deadline or time.monotonic() + self._retry_seconds
                if time.monotonic() >= deadline:
                    raise ServerError(
                        f"{str(url)!r} could not be read after {self._retry_seconds:g} seconds of "
                        f"retries: {error}. Check the network and the object store's endpoint"
                    ) from error
            time.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _connect(self, scheme: str) -> Driver:
        lock = self._connect_locks[scheme]
        if not lock.acquire(timeout=SOCKET_TIMEOUT_SECONDS):
            raise TransientError("the search for credentials has not finished")
        try:
            if scheme not in self._drivers:
                driver = driver_for(scheme)()
                self._connected_at[scheme] = time.monotonic()
                self._drivers[scheme] = driver
            return self._drivers[scheme]
        finally:
            lock.release()

    def _disconnect(self, scheme: str, refused: Driver, error: PermanentError) -> bool:
        """Drop a driver, so that the next request searches for credentials again.

        Returns whether a retry will use another driver than `refused`.
        """
        # Check before locking, because the thread that replaces the driver holds the lock.
        if self._drivers.get(scheme) is not refused:
            return True
        age = time.monotonic() - self._connected_at[scheme]
        if age < _MIN_SECONDS_BETWEEN_SEARCHES and not isinstance(error, CredentialsError):
            return False
        with self._connect_locks[scheme]:
            if self._drivers.get(scheme) is refused:
                del self._drivers[scheme]
        return True


@contextlib.contextmanager
def _decompressed(url: ObjectUrl, response: GetResponse) -> Iterator[io.BufferedIOBase]:
    """The content of a response that has the whole of a gzip-encoded object."""
    if response.data is None:
        raise SourceError(f"{str(url)!r} is too large to decompress. {_ENCODING_ADVICE}")
    body = io.BytesIO(response.data)
    try:
        # The store may have decompressed the object itself.
        yield gzip.GzipFile(fileobj=body) if response.info.is_gzip_encoded else body
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        reason = f"It is stored with `Content-Encoding: gzip`, but is not valid gzip ({error})"
        raise OSError(errno.EIO, reason, str(url)) from error


def not_found_error(url: ObjectUrl) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
