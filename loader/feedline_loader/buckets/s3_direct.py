"""Plain signed requests to S3, since one through s3fs costs more CPU than decoding its image.

They copy the address and the signing scope of a request that s3fs has just made. Whatever is
out of the ordinary goes back to s3fs.
"""

import hashlib
import hmac
import http.client
import os
import re
import ssl
import time
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Protocol
from urllib.parse import quote, urlsplit

from feedline_loader.buckets.store import (
    READS_AT_ONCE,
    SILENT_SECONDS,
    Answer,
    Ask,
    Entry,
    PassingFault,
    Refusal,
    failure_for,
    whole_size,
)

# Temporary credentials are renewed ten minutes before they expire.
_EXAMPLE_SECONDS = 120
_PAUSE_SECONDS = 2
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/]+)/s3/aws4_request,")
_NO_BODY = hashlib.sha256().hexdigest()


class Credentials(Protocol):
    access_key: str
    secret_key: str
    token: str | None


class Signer:
    """Signature Version 4, for requests with no query and no body."""

    def __init__(self, credentials: Credentials, region: str) -> None:
        self._credentials, self._region = credentials, region
        self._day_key = ("", b"")

    def headers(self, method: str, host: str, path: str, moment: str) -> dict[str, str]:
        headers = {"host": host, "x-amz-content-sha256": _NO_BODY, "x-amz-date": moment}
        if self._credentials.token:
            headers["x-amz-security-token"] = self._credentials.token
        names = ";".join(headers)
        lines = "".join([f"{name}:{value}\n" for name, value in headers.items()])
        request = hashlib.sha256(f"{method}\n{path}\n\n{lines}\n{names}\n{_NO_BODY}".encode())
        scope = f"{moment[:8]}/{self._region}/s3/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{request.hexdigest()}"
        signature = hmac.new(self._key(scope), text.encode(), "sha256").hexdigest()
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._credentials.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature}"
        )
        return headers

    def _key(self, scope: str) -> bytes:
        known_scope, key = self._day_key
        if known_scope != scope:
            key = f"AWS4{self._credentials.secret_key}".encode()
            for part in scope.split("/"):
                key = hmac.digest(key, part.encode(), "sha256")
            self._day_key = scope, key
        return key


@dataclass(frozen=True)
class _Route:
    secure: bool
    host: str
    top: str
    signer: Signer | None
    idle: deque[http.client.HTTPConnection]
    expires: float

    def connection(self) -> http.client.HTTPConnection:
        try:
            return self.idle.pop()
        except IndexError:
            if self.secure:
                return http.client.HTTPSConnection(
                    self.host, timeout=SILENT_SECONDS, context=_tls()
                )
            return http.client.HTTPConnection(self.host, timeout=SILENT_SECONDS)


class DirectReads:
    """For one bucket, and many threads."""

    def __init__(self) -> None:
        self._route: _Route | None = None
        self._paused_until = 0.0

    def wants_example(self) -> bool:
        return time.monotonic() >= (self._route.expires if self._route else self._paused_until)

    def follow(self, url: str, key: str, signature: str, credentials: Credentials | None) -> None:
        scheme, host, path, query, _ = urlsplit(url)
        scope = _SCOPE.match(signature)
        if query or not path.endswith(quote(key)) or (signature and not scope):
            return
        signer = Signer(credentials, scope[1]) if scope and credentials else None
        idle = self._route.idle if self._route and self._route.host == host else deque()
        top, expires = path.removesuffix(quote(key)), time.monotonic() + _EXAMPLE_SECONDS
        self._route = _Route(scheme == "https", host, top, signer, idle, expires)

    def ask(self, method: str, key: str, ask: Ask) -> Answer | None:
        """None leaves the request to s3fs."""
        route = self._route
        if route is None or time.monotonic() >= route.expires:
            return None
        connection = route.connection()
        is_new = connection.sock is None
        try:
            return _exchange(route, connection, method, route.top + quote(key), ask)
        except (FileNotFoundError, PassingFault):
            raise
        except (OSError, ValueError, http.client.HTTPException, Refusal) as error:
            connection.close()
            if is_new or isinstance(error, Refusal):
                self._route, self._paused_until = None, time.monotonic() + _PAUSE_SECONDS
            return None
        finally:
            if self._route is route and connection.sock and len(route.idle) < 2 * READS_AT_ONCE:
                route.idle.append(connection)
            else:
                connection.close()


def _exchange(
    route: _Route, connection: http.client.HTTPConnection, method: str, path: str, ask: Ask
) -> Answer:
    headers = ask.headers()
    if route.signer:
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers |= route.signer.headers(method, route.host, path, moment)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as reply:
        if reply.status not in (200, 206):
            reply.read()
            if reply.status == 304:
                return Answer(Entry(0, ask.unless), None)
            raise failure_for(reply.status, reply.reason)
        fields = {name.lower(): value for name, value in reply.headers.raw_items()}
        length = int(fields.get("content-length", ""))
        data = reply.read() if length <= ask.most else None
        if data is None and method == "GET":
            connection.close()
    return Answer(Entry(whole_size(fields, length), fields.get("etag", "").strip('"')), data)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
