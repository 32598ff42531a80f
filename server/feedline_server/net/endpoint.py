"""The server's ZeroMQ socket, the addresses that it listens on, and who may connect."""

import fcntl
import ipaddress
import os
import resource
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import zmq

from feedline_protocol.errors import ServerError
from feedline_server.net.auth import Keyring, ZapAuthenticator
from feedline_server.net.connections import Connections
from feedline_server.net.loop import Loop
from feedline_server.net.supervisor_link import Assignment
from feedline_server.options import ServerOptions

_LOCK_WAIT_SECONDS = 2.0
# Plain integers: `send_multipart` spends longer combining pyzmq's enums than sending.
_SEND_LAST = int(zmq.NOBLOCK)
_SEND_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)


class Endpoint:
    def __init__(
        self, options: ServerOptions, loop: Loop, assignment: Assignment | None = None
    ) -> None:
        """With `assignment`, accepts on a supervisor's listening sockets instead of binding."""
        self._options = options
        self._context = zmq.Context()
        self.socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self.addresses: list[str] = []
        self.flush_deadline = 0.0
        """The `time.monotonic()` until which `close` may wait for queued replies to be sent."""
        self._ipc_paths: list[Path] = []
        self.socket.linger = 0
        # By default a ROUTER silently drops the messages that it cannot deliver.
        self.socket.router_mandatory = True
        self.socket.sndhwm = 2 * options.max_open_requests + 64
        self.socket.rcvhwm = 2 * options.max_open_requests
        # ZeroMQ silently disconnects a peer that sends a larger frame. Allow twice our own limit,
        # so that a request that is moderately too large gets an error reply instead.
        self.socket.maxmsgsize = 2 * options.max_message_bytes + 4096
        # Drop the TCP connection of a peer that stops reading, which frees its queued replies.
        self.socket.tcp_maxrt = int(1000 * options.client_timeout)
        self.connections = Connections(self.socket, loop)
        # pyzmq starts a thread and opens sockets for its first zero-copy frame. If that fails for
        # lack of descriptors, the process aborts or hangs, so create such a frame now.
        zmq.Frame(b"\0", copy=False)
        try:
            if options.keys:
                key = assignment.server_key if assignment else None
                self._require_keys(Keyring(Path(options.keys), key), loop)
            if assignment is None:
                for address in options.bind:
                    self._bind(address)
            else:
                for address, descriptor in assignment.listeners.items():
                    self.socket.setsockopt(zmq.USE_FD, descriptor)
                    self.socket.bind(address)
                    self.addresses.append(address)
        except BaseException:
            self.close()
            raise

    def receive(self) -> tuple[bytes, list[zmq.Frame]]:
        """The sender's routing id, and the frames of its message."""
        route, frames = self.socket.recv(), [self.socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(self.socket.recv(copy=False))
        return route, frames

    def send(self, frames: Sequence[Any]) -> None:
        """Never blocks. The first frame is the routing id."""
        for frame in frames[:-1]:
            self.socket.send(frame, _SEND_MORE, copy=False)
        self.socket.send(frames[-1], _SEND_LAST, copy=False)

    def close(self) -> None:
        for path in self._ipc_paths:
            path.unlink(missing_ok=True)
        self.connections.close()
        self._context.destroy(linger=max(0, int(1000 * (self.flush_deadline - time.monotonic()))))

    def _require_keys(self, keyring: Keyring, loop: Loop) -> None:
        self.socket.curve_secretkey = keyring.server_key().secret.encode()
        self.socket.curve_server = True
        authenticator = ZapAuthenticator(self._context, keyring)
        loop.watch(authenticator.socket, authenticator.handle_request)

    def _bind(self, address: str) -> None:
        scheme, location = check_address(address, self._options)
        address = f"{scheme}://{location}"
        self.socket.backlog = listen_backlog(scheme, self._options)
        self.socket.ipv6 = location.startswith("[")
        try:
            if scheme == "ipc" and not location.startswith("@"):
                with claim_socket_file(Path(location), self._options.permissions):
                    self.socket.bind(address)
                self._ipc_paths.append(Path(location).absolute())
            else:
                self.socket.bind(address)
        except (zmq.ZMQError, OSError) as error:
            raise ServerError(
                f"Cannot listen on {address}: {error.strerror or error}. Choose another --bind."
            ) from None
        self.addresses.append(self.socket.getsockopt_string(zmq.LAST_ENDPOINT))


def check_address(address: str, options: ServerOptions) -> tuple[str, str]:
    """Split an address into its scheme and the rest. Raises if the server may not listen there."""
    scheme, _, location = address.replace("tcp://localhost:", "tcp://127.0.0.1:").partition("://")
    if scheme not in ("tcp", "ipc") or not location:
        raise ServerError(f"Cannot listen on {address!r}: write tcp://HOST:PORT or ipc://PATH.")
    is_file = scheme == "ipc" and not location.startswith("@")
    if not (is_file or is_loopback(location) or options.keys or options.insecure):
        raise ServerError(
            f"On {address}, anyone who can reach this machine could read the data. Make keys "
            "with `feedline keygen` and pass --keys, or pass --insecure on a trusted network."
        )
    return scheme, location


def listen_backlog(scheme: str, options: ServerOptions) -> int:
    # ZeroMQ aborts the process if it accepts an ipc:// connection while no descriptor is free.
    # A short listen backlog slows a burst of connections, so the server can cut the surplus.
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(options.max_clients, max_files // 64 if scheme == "ipc" else max_files)


def is_loopback(host_and_port: str) -> bool:
    host = host_and_port.rpartition(":")[0].strip("[]")
    try:
        return host in ("lo", "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@contextmanager
def claim_socket_file(path: Path, permissions: int) -> Iterator[None]:
    """Guards an ipc:// bind. Raises if the path is taken, since ZeroMQ would replace the file."""
    folder = os.open(path.parent, os.O_RDONLY)
    previous_mask = os.umask(0o777 & ~permissions)
    try:
        # If two servers start together, the lock makes the second see the first's socket.
        _try_to_lock(folder)
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe, suppress(ConnectionRefusedError):
                probe.settimeout(1)
                probe.connect(str(path))
                raise OSError("another server is listening there")
        elif os.path.lexists(path):
            raise OSError("a file that is not a socket is there")
        yield
    finally:
        os.umask(previous_mask)
        os.close(folder)


def _try_to_lock(folder: int) -> None:
    """Gives up if another program keeps the folder locked, or if the file system has no locks."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    with suppress(OSError):
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.01)
