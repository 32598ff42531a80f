"""Listening sockets that a supervisor opens, and that its processes accept connections on.

All the processes accept on the sockets of --bind, so those addresses work while any process lives.
Each process also has addresses of its own. The supervisor keeps every socket open, so a restarted
process has the same addresses.
"""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from feedline_protocol.errors import ServerError
from feedline_protocol.messages import GpuProcess
from feedline_server.net.endpoint import check_address, claim_socket_file, listen_backlog
from feedline_server.options import ServerOptions


class Listeners:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._sockets: dict[str, socket.socket] = {}
        self._paths: list[Path] = []

    def descriptors(self, addresses: list[str]) -> dict[str, int]:
        return {address: self._sockets[address].fileno() for address in addresses}

    def open_shared(self) -> list[str]:
        """Listen on --bind. Returns the addresses, with any wildcard port filled in."""
        return [self._open(address, "--bind") for address in self._options.bind]

    def open_own(
        self, shared: list[str], gpu: int, uuid: str, port: int
    ) -> tuple[GpuProcess, list[str]]:
        """Listen beside each shared address, on one port for all hosts. Port 0 picks a free one."""
        suffix = f".gpu{gpu}"
        own = [self._open(each + suffix, "--bind") for each in shared if each.startswith("ipc:")]
        hosts = {each.rpartition(":")[0] for each in shared if each.startswith("tcp:")}
        # A wildcard host covers the others, and would conflict with them on one port.
        if "tcp://[::]" in hosts:
            hosts = {"tcp://[::]"}
        elif "tcp://0.0.0.0" in hosts:
            hosts = {"tcp://0.0.0.0", *(host for host in hosts if "[" in host)}
        for host in sorted(hosts):
            own.append(self._open(f"{host}:{port}", "--first-gpu-port"))
            port = int(own[-1].rpartition(":")[2])
        return GpuProcess(uuid, port, suffix), own

    def close(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)
        for listener in self._sockets.values():
            listener.close()

    def _open(self, address: str, option: str) -> str:
        scheme, location = check_address(address, self._options)
        try:
            if scheme == "tcp":
                listener = _bind_tcp(location)
                host, port, *_ = listener.getsockname()
                address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
            else:
                listener = self._bind_unix(location)
        except (OSError, ValueError, OverflowError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ServerError(
                f"Cannot listen on {address}: {reason}. Choose another {option}."
            ) from None
        self._sockets[address] = listener
        listener.listen(listen_backlog(scheme, self._options))
        # A connection wakes every process, and those that do not get it must not block.
        listener.setblocking(False)
        return address

    def _bind_unix(self, location: str) -> socket.socket:
        if location.startswith("@"):
            return socket.create_server("\0" + location[1:], family=socket.AF_UNIX)
        path = Path(location)
        with claim_socket_file(path, self._options.permissions):
            path.unlink(missing_ok=True)
            listener = socket.create_server(location, family=socket.AF_UNIX)
        self._paths.append(path.absolute())
        return listener


def _bind_tcp(location: str) -> socket.socket:
    """Takes what ZeroMQ takes: an IP address, an interface's name or *, then a port or *."""
    host, _, port_text = location.rpartition(":")
    port = 0 if port_text == "*" else int(port_text)
    if host.startswith("["):
        return socket.create_server(
            (host.strip("[]"), port), family=socket.AF_INET6, dualstack_ipv6=True
        )
    with suppress(KeyError, StopIteration):
        entries = psutil.net_if_addrs()[host]
        host = next(entry.address for entry in entries if entry.family == socket.AF_INET)
    return socket.create_server(("0.0.0.0" if host == "*" else host, port))
