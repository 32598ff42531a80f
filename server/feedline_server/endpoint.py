"""The server's ZeroMQ socket, and the addresses that it listens on."""

import os
from pathlib import Path

import zmq

from feedline_protocol.errors import ServerError
from feedline_server.options import ServerOptions


class Endpoint:
    def __init__(self, options: ServerOptions) -> None:
        self._context = zmq.Context()
        self.socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self.addresses: list[str] = []
        self.ipc_paths: list[Path] = []
        self.socket.linger = 0
        # By default a ROUTER drops, unannounced, what it cannot deliver.
        self.socket.router_mandatory = True
        self.socket.sndhwm = 2 * options.max_open_requests + 64
        # ZeroMQ cuts a peer off without a word; up to here, the service can say why.
        self.socket.maxmsgsize = 2 * options.max_message_bytes + 4096
        # Frees what is queued for a peer that has stopped reading.
        self.socket.tcp_maxrt = int(1000 * options.client_timeout)
        try:
            for address in options.bind:
                self._bind(address)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._context.destroy(linger=0)
        for path in self.ipc_paths:
            path.unlink(missing_ok=True)

    def _bind(self, address: str) -> None:
        if not address.startswith(("tcp://", "ipc://")):
            raise ServerError(f"Cannot listen on {address!r}: write tcp://HOST:PORT or ipc://PATH.")
        previous_mask = os.umask(0o177)
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise ServerError(
                f"Cannot listen on {address}: {error.strerror}. Choose another with --bind."
            ) from None
        finally:
            os.umask(previous_mask)
        self.addresses.append(self.socket.getsockopt_string(zmq.LAST_ENDPOINT))
        if address.startswith("ipc://"):
            self.ipc_paths.append(Path(address.removeprefix("ipc://")).absolute())
