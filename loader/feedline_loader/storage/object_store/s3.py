"""The driver for S3 and compatible stores. s3fs finds the credentials, endpoint and region."""

import asyncio
import contextvars
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import aiohttp
import botocore.exceptions
import botocore.parsers
import botocore.utils
import fsspec.asyn
import fsspec.config
import s3fs

from feedline_loader.storage.object_store import driver
from feedline_loader.storage.object_store.driver import GetRequest, GetResponse, ObjectInfo
from feedline_loader.storage.object_store.s3_direct import DirectReader
from feedline_loader.storage.object_store.urls import ObjectUrl

Result = TypeVar("Result")

_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.FlexibleChecksumError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.parsers.ResponseParserError,
    aiohttp.ClientError,
    asyncio.TimeoutError,
    OSError,
)
# Stores send these error codes with any status, and each store has its own spellings.
_TRANSIENT_CODE = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Limit|Rate|Throughput)Exceeded|RequestTimeout"
)
_CREDENTIALS_CODE = re.compile("Token|AccessKey|Signature")
_last_signer: contextvars.ContextVar[Any] = contextvars.ContextVar("last_signer")
_last_request: contextvars.ContextVar[Any] = contextvars.ContextVar("last_request")


class S3Driver:
    """Tries each read as a direct request, which uses less CPU, and falls back to s3fs."""

    def __init__(self) -> None:
        settings = {
            "max_pool_connections": driver.MAX_CONCURRENT_REQUESTS,
            "read_timeout": driver.SOCKET_TIMEOUT_SECONDS,
            "retries": {"total_max_attempts": 1},
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
        }
        self._fs = s3fs.S3FileSystem(config_kwargs=settings, skip_instance_cache=True)
        self._client = self._run(self._fs.set_session)
        self._client.meta.events.register("before-sign.s3", _record_signer)
        self._client.meta.events.register("before-send.s3", _record_request)
        self._direct: defaultdict[str, DirectReader] = defaultdict(DirectReader)

    def head(self, url: ObjectUrl) -> ObjectInfo:
        response = self._direct[url.bucket].send("HEAD", url.key, GetRequest(max_bytes=-1))
        return response.info if response else self._run(self._head, url)

    def get(self, url: ObjectUrl, request: GetRequest) -> GetResponse:
        response = self._direct[url.bucket].send("GET", url.key, request)
        return response or self._run(self._get, url, request)

    def list(
        self, url: ObjectUrl, recursive: bool, limit: int, token: str | None
    ) -> driver.ListPage:
        query = {"Bucket": url.bucket, "Prefix": url.prefix, "MaxKeys": limit}
        if not recursive:
            query["Delimiter"] = "/"
        if token:
            query["ContinuationToken"] = token
        reply = self._run(lambda: self._client.list_objects_v2(**query, **self._fs.req_kw))
        if "IsTruncated" not in reply:
            raise driver.TransientError("the response is not a listing")
        return driver.ListPage(
            [(item["Key"], _info(item["Size"], item)) for item in reply.get("Contents", ())],
            [item["Prefix"] for item in reply.get("CommonPrefixes", ())],
            reply["NextContinuationToken"] if reply["IsTruncated"] else None,
        )

    async def _head(self, url: ObjectUrl) -> ObjectInfo:
        try:
            reply = await self._client.head_object(
                Bucket=url.bucket, Key=url.key, **self._fs.req_kw
            )
        except botocore.exceptions.ClientError as error:
            if _http_status(error) not in (400, 403):
                raise
            # Only the body tells throttling from an expired token, and HEAD's response has none.
            return (await self._get(url, GetRequest(max_bytes=-1))).info
        await self._enable_direct_reads(url)
        return _info(reply["ContentLength"], reply)

    async def _get(self, url: ObjectUrl, request: GetRequest) -> GetResponse:
        conditions = {name.replace("-", ""): value for name, value in request.headers().items()}
        try:
            reply = await self._client.get_object(
                Bucket=url.bucket, Key=url.key, **conditions, **self._fs.req_kw
            )
        except botocore.exceptions.ClientError as error:
            # 304: not modified. 416: the object has become too short for the range.
            if (status := _http_status(error)) not in (304, 416):
                raise
            await self._enable_direct_reads(url)
            return GetResponse(ObjectInfo(0, request.cached_version if status == 304 else ""), None)
        async with reply["Body"]:
            length = reply.get("ContentLength", 0)
            data = await reply["Body"].read() if length <= request.max_bytes else None
        await self._enable_direct_reads(url)
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        size = driver.object_size(headers, len(data or b"") or length)
        return GetResponse(_info(size, reply), data)

    async def _enable_direct_reads(self, url: ObjectUrl) -> None:
        """Use the request that just succeeded as the template for the bucket's direct reads."""
        direct, request = self._direct[url.bucket], _last_request.get()
        if not direct.needs_template() or self._fs.req_kw or self._client.meta.config.proxies:
            return
        if botocore.utils.get_environ_proxies(request.url):
            return
        authorization = request.headers.get("Authorization", b"").decode()
        credentials = None
        if authorization:
            credentials = (await _last_signer.get().get_auth_instance("s3", "", "s3v4")).credentials
        direct.set_template(request.url, url.key, authorization, credentials)

    def _run(self, request: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
        try:
            result: Result = fsspec.asyn.sync(self._fs.loop, request, *arguments)
        except botocore.exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            status = _http_status(error)
            if _TRANSIENT_CODE.search(code):
                raise driver.TransientError(f"HTTP {status} {code}") from error
            if status < 500 and _CREDENTIALS_CODE.search(code):
                raise driver.CredentialsError(f"HTTP {status} {code}") from error
            raise driver.error_for_status(status, "" if code.isdigit() else code) from error
        except botocore.exceptions.NoCredentialsError as error:
            raise driver.CredentialsError(str(error)) from error
        except _NETWORK_ERRORS as error:
            raise driver.TransientError(str(error) or type(error).__name__) from error
        except (botocore.exceptions.BotoCoreError, ValueError) as error:
            raise driver.PermanentError(str(error)) from error
        return result


def _record_signer(request_signer: object, **_: object) -> None:
    _last_signer.set(request_signer)


def _record_request(request: object, **_: object) -> None:
    _last_request.set(request)


def _http_status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _info(size: int, reply: dict[str, Any]) -> ObjectInfo:
    return ObjectInfo(size, reply.get("ETag", "").strip('"'))
