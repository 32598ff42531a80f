"""The interface of an object store driver: single requests, which `ObjectStoreClient` retries."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from feedline_loader.storage.object_store.urls import ObjectUrl

MAX_CONCURRENT_REQUESTS = 64
SOCKET_TIMEOUT_SECONDS = 15


class TransientError(Exception):
    """A failure that a retry may fix."""


class PermanentError(Exception):
    """A failure that a retry will not fix, such as denied access."""


class CredentialsError(PermanentError):
    """The credentials are missing, expired or invalid, as opposed to lacking a permission."""


class ObjectInfo(NamedTuple):
    size: int
    version: str
    """The ETag or generation, which changes with the content. Empty if the store sends none."""
    is_gzip_encoded: bool = False
    """The store has compressed the content. `size` and byte ranges count compressed bytes."""


class GetRequest(NamedTuple):
    byte_range: tuple[int, int] | None = None
    """Start and exclusive end, or None for the whole object."""
    max_bytes: int = 1 << 62
    cached_version: str = ""

    def headers(self) -> dict[str, str]:
        if self.byte_range:
            return {"Range": f"bytes={self.byte_range[0]}-{self.byte_range[1] - 1}"}
        return {"If-None-Match": f'"{self.cached_version}"'} if self.cached_version else {}


class GetResponse(NamedTuple):
    info: ObjectInfo
    data: bytes | None
    """None if the content exceeds `max_bytes`, or the object still has the `cached_version`."""


class ListPage(NamedTuple):
    objects: list[tuple[str, ObjectInfo]]
    prefixes: list[str]
    next_token: str | None


class Driver(Protocol):
    """Raises FileNotFoundError (no such object or bucket), TransientError or PermanentError."""

    def head(self, url: ObjectUrl) -> ObjectInfo: ...

    def get(self, url: ObjectUrl, request: GetRequest) -> GetResponse: ...

    def list(self, url: ObjectUrl, recursive: bool, limit: int, token: str | None) -> ListPage: ...


def hash_to_int(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def error_for_status(status: int, detail: str = "") -> Exception:
    if status == 404:
        return FileNotFoundError()
    kind = TransientError if status >= 500 or status in (408, 429) else PermanentError
    return kind(f"HTTP {status} {detail}".strip())


def object_size(headers: Mapping[str, str], body_length: int) -> int:
    """The size of the whole object, even if the response has only a range of it."""
    return int(headers.get("content-range", "").rpartition("/")[2] or body_length)
