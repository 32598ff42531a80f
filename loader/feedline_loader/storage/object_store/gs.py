"""The driver for Google Cloud Storage. gcsfs finds the credentials."""

import asyncio
from typing import Any

import aiohttp
import fsspec.config
import gcsfs.core
import gcsfs.retry
import google.auth.exceptions
import requests

from feedline_loader.storage.object_store import driver
from feedline_loader.storage.object_store.driver import GetRequest, GetResponse, ObjectInfo
from feedline_loader.storage.object_store.urls import ObjectUrl

_NETWORK_ERRORS = (
    aiohttp.ClientError,
    asyncio.TimeoutError,
    requests.RequestException,
    google.auth.exceptions.TransportError,
    ConnectionError,
    TimeoutError,
)
_PERMANENT_ERRORS = (google.auth.exceptions.GoogleAuthError, OSError, ValueError)


class GoogleStorageDriver:
    def __init__(self) -> None:
        seconds = driver.SOCKET_TIMEOUT_SECONDS
        timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        settings = fsspec.config.apply_config(gcsfs.core.GCSFileSystem, {})
        # aiohttp cannot decompress a range of a gzip-encoded object, and applies no size limit.
        session = {**(settings.get("session_kwargs") or {}), "auto_decompress": False}
        try:
            self._fs = gcsfs.core.GCSFileSystem(
                access="read_only",
                requests_timeout=timeout,
                session_kwargs=session,
                skip_instance_cache=True,
            )
        except _PERMANENT_ERRORS as error:
            raise driver.PermanentError(str(error)) from error

    def head(self, url: ObjectUrl) -> ObjectInfo:
        return _info(self._get_json("b/{}/o/{}", url.bucket, url.key))

    def get(self, url: ObjectUrl, request: GetRequest) -> GetResponse:
        if request.cached_version and (info := self.head(url)).version == request.cached_version:
            return GetResponse(info, None)
        # gcsfs reads the whole response, so only a range keeps a huge object out of memory.
        ranged = GetRequest(request.byte_range or (0, request.max_bytes + 1)).headers()
        # Otherwise the store decompresses a gzip-encoded object, and ignores the range.
        ranged["Accept-Encoding"] = "gzip"
        try:
            headers, data = self._get("b/{}/o/{}", url.bucket, url.key, alt="media", headers=ranged)
        except driver.PermanentError as error:
            # 416: the object is too short for the range.
            if getattr(error.__cause__, "code", None) != 416:
                raise
            return GetResponse(self.head(url), b"")
        version = headers.get("x-goog-generation") or self.head(url).version
        is_gzip_encoded = headers.get("content-encoding") == "gzip"
        info = ObjectInfo(driver.object_size(headers, len(data)), version, is_gzip_encoded)
        if request.byte_range and request.byte_range[0] == 0:
            data = data[: request.byte_range[1]]  # The store may have ignored the range.
        return GetResponse(info, data if len(data) <= request.max_bytes else None)

    def list(
        self, url: ObjectUrl, recursive: bool, limit: int, token: str | None
    ) -> driver.ListPage:
        query = {"prefix": url.prefix, "delimiter": None if recursive else "/", "maxResults": limit}
        reply = self._get_json("b/{}/o", url.bucket, **query, pageToken=token)
        objects = [(item["name"], _info(item)) for item in reply.get("items", ())]
        return driver.ListPage(objects, reply.get("prefixes", []), reply.get("nextPageToken"))

    def _get_json(self, path: str, *names: str, **query: object) -> Any:
        headers = {"Accept-Encoding": "identity"}
        return self._get(path, *names, **query, headers=headers, json_out=True)

    def _get(self, path: str, *names: str, **options: object) -> Any:
        """GET from the JSON API, with `names` filled into `path`."""
        try:
            return self._fs.call("GET", path, *names, **options)
        except FileNotFoundError:
            raise
        except gcsfs.retry.HttpError as error:
            raise driver.error_for_status(error.code, str(error.message)) from error
        except _NETWORK_ERRORS as error:
            raise driver.TransientError(str(error) or type(error).__name__) from error
        except _PERMANENT_ERRORS as error:
            raise driver.PermanentError(str(error)) from error


def _info(metadata: dict[str, Any]) -> ObjectInfo:
    is_gzip_encoded = metadata.get("contentEncoding") == "gzip"
    return ObjectInfo(int(metadata["size"]), str(metadata["generation"]), is_gzip_encoded)
