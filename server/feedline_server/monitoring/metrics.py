"""`/metrics` and `/healthz`, on their own threads so that they answer if the event loop hangs."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import InfoMetricFamily as Info
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from feedline_protocol.errors import ServerError

_MAX_CONNECTIONS = 8


class MetricsServer(socketserver.ThreadingTCPServer, Collector):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, stuck_seconds: float = 10.0) -> None:
        self._stuck_seconds = stuck_seconds
        self._connections: list[socket.socket] = []
        self._status: Mapping[str, Any] = {}
        self._updated_at = time.monotonic()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise ServerError(
                f"Cannot serve metrics on {host}, port {port}: {error.strerror}. "
                "Choose another --metrics."
            ) from None
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def update(self, status: Mapping[str, Any]) -> None:
        """The event loop calls this regularly. If the calls stop, `health` reports "stuck"."""
        self._status, self._updated_at = status, time.monotonic()

    def health(self) -> str:
        if not self._status:
            return "starting"
        if time.monotonic() - self._updated_at > self._stuck_seconds:
            return "stuck"
        return self._status.get("failure") or ("draining" if self._status["draining"] else "ok")

    def collect(self) -> Iterator[Metric]:
        yield Gauge("feedline_healthy", "1 while /healthz says ok.", self.health() == "ok")
        if not (status := self._status):
            return
        cache, clients = status["cache"], status["clients"]
        waiting = sum(client["open_requests"] for client in clients)
        engine = {"engine": status["engine"], "threads": str(status["threads"])}
        yield Info("feedline_engine", "The engine that builds the batches.", engine)
        for kind, name, help, value in (
            (Counter, "samples_served", "Samples sent.", status["samples_served"]),
            (Counter, "bad_samples", "Bad samples substituted.", status["bad_samples"]),
            (Counter, "batches_shared", "Batches reused across jobs.", status["batches_shared"]),
            (Counter, "cache_hits", "Hits in the cache of decoded images.", cache["hits"]),
            (Counter, "cache_misses", "Misses in the cache of decoded images.", cache["misses"]),
            (Gauge, "cache_used_bytes", "Size of the cached images.", cache["used"]),
            (Gauge, "cache_capacity_bytes", "The --cache option.", cache["capacity"]),
            (Gauge, "shared_memory_bytes", "Memory for batches.", status["shared_memory_bytes"]),
            (Gauge, "clients", "Open sessions.", len(clients)),
            (Gauge, "open_requests", "Batch requests not yet answered.", waiting),
            (Gauge, "open_recipes", "Recipes in use or recently used.", status["open_recipes"]),
        ):
            yield kind(f"feedline_{name}", help, value)
        if processes := status.get("processes"):
            up = Gauge("feedline_gpu_up", "1 while the GPU's process serves.", labels=["gpu"])
            restarts = Counter("feedline_gpu_restarts", "Restarts of the process.", labels=["gpu"])
            for process in processes:
                up.add_metric([str(process["gpu"])], process["state"] == "serving")
                restarts.add_metric([str(process["gpu"])], process["restarts"])
            yield from (up, restarts)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Each connection takes a descriptor and a thread, so cut the oldest if there are many."""
        self._connections = [other for other in self._connections if other.fileno() >= 0]
        self._connections.append(request)
        if len(self._connections) > _MAX_CONNECTIONS:
            with suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print no traceback when a probe disconnects early."""


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self._send(HTTPStatus.OK, encode(self.server.registry), content_type)
        elif path == "/healthz":
            health = self.server.health()
            code = HTTPStatus.OK if health == "ok" else HTTPStatus.SERVICE_UNAVAILABLE
            self._send(code, f"{health}\n".encode())
        else:
            self._send(HTTPStatus.NOT_FOUND, b"Not found. Use /metrics or /healthz.\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests, since probes would flood the log."""

    def _send(self, code: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
