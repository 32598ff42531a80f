"""S3 and GCS servers on loopback, and a relay that logs requests and injects faults."""

import contextlib
import gzip
import http.client
import itertools
import logging
import os
import re
import subprocess
import threading
import time
from collections import deque
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import botocore.session
import fsspec.config
import pytest
import requests
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import get_canned_acl, s3_backends
from moto.server import ThreadedMotoServer

from feedline_loader.sources import SourceContext, open_source
from feedline_loader.storage.object_store.client import ObjectStoreClient
from feedline_loader.storage.roots import Roots

_numbers = itertools.count()
# Each test makes new botocore sessions, which would each parse S3's description again.
_shared_loader = cache(botocore.session.create_loader)


@contextlib.contextmanager
def only_loopback(endpoint):
    """Dummy credentials, one endpoint, and no look-up of settings or metadata anywhere."""
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "STORAGE_EMULATOR_HOST": endpoint,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        for protocol, options in {"s3": {}, "s3a": {}, "gcs": {}, "gs": {"token": "anon"}}.items():
            patch.setitem(fsspec.config.conf, protocol, options)
        patch.setattr(botocore.session, "create_loader", _shared_loader)
        yield


@contextlib.contextmanager
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextlib.contextmanager
def rclone_server(folder, *flags):
    """Yields the URL of an S3 server that verifies signatures. Each subfolder is a bucket."""
    command = ["rclone", "serve", "s3", folder, "--addr", "127.0.0.1:0", "--config", os.devnull]
    command += ["--auth-key", "dummy,dummy", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"https?://127\.0\.0\.1:\d+", line) for line in process.stderr)
            yield next(filter(None, matches))[0]
        finally:
            process.kill()


class _TranscodingHandler(RequestHandler):
    """Serves gzip-encoded objects as Google documents it, which the emulator does not."""

    def do_GET(self):
        url = urlsplit(self.path)
        key = unquote(url.path.rpartition("/")[2])
        metadata = self.storage.objects.get("bucket", {}).get(key, {})
        if "alt=media" not in url.query or metadata.get("contentEncoding") != "gzip":
            super().do_GET()
            return
        body = self.storage.get_file("bucket", key)
        if self.server.always_decompress or "gzip" not in self.headers["Accept-Encoding"]:
            self.send_response(200)
            body = gzip.decompress(body)
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            size, body = len(body), body[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{size}")
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def gs_server(always_decompress=False):
    """Yields the URL of a Google Cloud Storage emulator with one bucket, named "bucket"."""
    storage = Storage(use_memory_fs=True)
    create_bucket("bucket", storage)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_TranscodingHandler, storage)) as server:
        server.always_decompress = always_decompress
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with only_loopback(url):
            yield url
        server.shutdown()


def upload_to_gs(emulator, key, data, **metadata):
    url = f"{emulator}/upload/storage/v1/b/bucket/o?uploadType=media&name={quote(key)}"
    headers = {"Content-Type": "application/octet-stream"}
    requests.post(url, data, headers=headers, timeout=20).raise_for_status()
    if metadata:
        url = f"{emulator}/storage/v1/b/bucket/o/{quote(key, safe='')}"
        requests.patch(url, json=metadata, timeout=20).raise_for_status()


class Bucket:
    """A new S3 bucket, filled through moto's backend because that is much faster than HTTP."""

    def __init__(self):
        self.name = f"bucket-{next(_numbers)}"
        self.url = f"s3://{self.name}"
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket(self.name, "us-east-1")

    def put(self, key, data=None, public=False):
        stored = self._backend.put_object(self.name, key, key.encode() if data is None else data)
        if public:
            stored.set_acl(get_canned_acl("public-read"))

    def remove(self, key):
        self._backend.delete_object(self.name, key)

    def copy(self, folder, prefix):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


class HttpRelay(ThreadingHTTPServer):
    """Each item of `faults` breaks one response, and `delay` slows all.

    A fault is "drop", "cut", a status, or a status and an S3 error code. Requests that are signed
    with one of the `expired_keys` are refused.
    """

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.port, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.faults, self.delay = deque(), 0
        self.expired_keys = []
        self.seen, self.waiting, self.max_waiting = [], set(), 0
        self.body_sizes = []

    def statuses(self):
        """The HTTP statuses of the requests since the last call."""
        seen, self.seen = self.seen, []
        return [status for _, status in seen]

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        relay, fault = self.server, None
        with contextlib.suppress(IndexError):
            fault = relay.faults.popleft()
        relay.latest = self.client_address, self.headers
        relay.waiting.add(self)
        relay.max_waiting = max(relay.max_waiting, len(relay.waiting))
        time.sleep(relay.delay)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.port)) as store:
            store.request(self.command, self.path, headers=dict(self.headers))
            reply = store.getresponse()
            status, headers, body = reply.status, reply.getheaders(), reply.read()
        relay.waiting.remove(self)
        if any(f"={key}/" in self.headers["Authorization"] for key in relay.expired_keys):
            fault = 400, "ExpiredToken"
        if isinstance(fault, int):
            status, headers, body = fault, [("Content-Length", "0")], b""
        elif isinstance(fault, tuple):
            error = f"<Error><Code>{fault[1]}</Code></Error>".encode()
            status, headers = fault[0], [("Content-Length", str(len(error)))]
            body = b"" if self.command == "HEAD" else error
        relay.seen.append((f"{self.command} {self.path}", status))
        relay.body_sizes.append(len(body))
        self.close_connection = fault in ("drop", "cut")
        if fault != "drop":
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() != "connection":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def opened_in(spec, roots, cache_dir, cache_bytes=0, retry_seconds=20, **options):
    confined = Roots(roots, ObjectStoreClient(cache_dir, cache_bytes, retry_seconds))
    return open_source(spec, SourceContext(confined, confined.paths[0], cache_dir, **options))
