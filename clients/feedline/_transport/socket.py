"""A ZeroMQ socket to each server, and a pipe that wakes the thread polling those sockets."""

import socket
import struct
import sys
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from feedline._transport.descriptors import DESCRIPTORS_PER_SERVER, require_descriptors
from feedline_protocol.errors import AccessError, RecipeError, ServerUnavailableError
from feedline_protocol.keys import ClientKey

_MONITORED_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# Plain integers, because combining pyzmq's enum flags takes longer than sending a frame.
_SEND_FIRST, _SEND_LAST = int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.NOBLOCK)
_SUSPECT_KEY_AFTER_HANGUPS = 3
# Linux's struct tcp_info, up to tcpi_bytes_acked and tcpi_bytes_received.
_TCP_BYTE_COUNTS = struct.Struct("120xQQ")
# A frozen server's kernel still acknowledges pings, so a few bytes sent are no sign of life.
_MIN_UPLOAD_BYTES = 1024


class DealerSocket:
    """A ZeroMQ socket to one server, monitored to detect a wrong key or a slow link."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], address: str, key: ClientKey | None
    ) -> None:
        self._address = address
        self._key = key
        self._hangups = 0
        self._descriptor = -1
        self._byte_counts: tuple[int, int] | None = None
        require_descriptors(DESCRIPTORS_PER_SERVER)
        self.raw: zmq.Socket[bytes] = context.socket(zmq.DEALER)
        self.raw.linger = 0
        self.raw.reconnect_ivl = 50
        self.raw.reconnect_ivl_max = 500
        # Limit each connection attempt (in ms), or TCP's retry delay would keep growing during an
        # outage.
        self.raw.connect_timeout = 4000
        self.raw.ipv6 = "[" in address
        self._monitor = self.raw.get_monitor_socket(_MONITORED_EVENTS)
        try:
            if key is not None:
                self.raw.curve_serverkey = key.server_public.encode()
                self.raw.curve_publickey = key.public.encode()
                self.raw.curve_secretkey = key.secret.encode()
            self.raw.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise RecipeError(f"Cannot use the address {address}: {error.strerror}.") from None

    def send(self, version: bytes, header: bytes) -> None:
        """Send a message's two frames, or raise `zmq.Again` if the queue is full."""
        self.raw.send(version, _SEND_FIRST)
        self.raw.send(header, _SEND_LAST)

    def receive(self) -> list[memoryview]:
        """The frames of one message. Several times faster than `recv_multipart`."""
        frames = [self.raw.recv(copy=False)]
        while frames[-1].more:
            frames.append(self.raw.recv(copy=False))
        return [frame.buffer for frame in frames]

    def poll_events(self) -> AccessError | None:
        """Catch up with the connection's events. Returns the reason if the server rejected us."""
        while self._monitor.poll(0):
            message = recv_monitor_message(self._monitor)
            match message["event"]:
                case zmq.EVENT_CONNECTED:
                    self._descriptor = int(message["value"])
                case zmq.EVENT_DISCONNECTED:
                    self._descriptor, self._byte_counts = -1, None
                case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    self._hangups, self._byte_counts = 0, tcp_byte_counts(self._descriptor)
                case zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    return AccessError(
                        f"The server at {self._address} does not allow this client's key. The "
                        "key's .pub file must be in the server's --keys folder."
                    )
                case zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                    return self._handshake_error()
                case zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
                    self._hangups += 1
        return None

    @property
    def lacks_byte_counts(self) -> bool:
        """Whether the socket is connected but lacks the byte counts that `poll_transfer` needs."""
        return self._descriptor >= 0 and self._byte_counts is None

    def poll_transfer(self) -> bool:
        """Whether data has moved since the last call. ZeroMQ itself shows only whole messages."""
        if (before := self._byte_counts) is None or not (now := tcp_byte_counts(self._descriptor)):
            return False
        self._byte_counts = now
        return now[0] - before[0] >= _MIN_UPLOAD_BYTES or now[1] > before[1]

    @property
    def suspected_auth_error(self) -> AccessError | None:
        """Repeated hangups suggest a wrong key, though a proxy with no backend also hangs up."""
        return self._handshake_error() if self._hangups >= _SUSPECT_KEY_AFTER_HANGUPS else None

    def close(self, linger_ms: int = 0) -> None:
        self.raw.disable_monitor()
        self._monitor.close(linger=0)
        self.raw.close(linger=linger_ms)

    def _handshake_error(self) -> AccessError:
        cause = (
            "This client's key is wrong: it was made for another server, or the server uses no keys"
            if self._key
            else "It wants a key: pass key= or set FEEDLINE_KEY to a file from `feedline keygen`"
        )
        return AccessError(
            f"The server at {self._address} aborts the handshake. {cause}. "
            "Otherwise, the program at that address is not Feedline."
        )


def tcp_byte_counts(descriptor: int) -> tuple[int, int] | None:
    """The bytes that a TCP connection has sent and received, or None if the system cannot tell."""
    if sys.platform != "linux":
        return None
    with suppress(OSError, struct.error):
        # With SOCK_NONBLOCK, Python leaves the blocking mode of ZeroMQ's descriptor alone.
        borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        try:
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTE_COUNTS.size)
        finally:
            borrowed.detach()
        sent, received = _TCP_BYTE_COUNTS.unpack(info)
        # The handshake has already arrived, so 0 bytes received means that the system does not
        # count them, as in some sandboxes.
        return (sent, received) if received else None
    return None


class WakeupPipe:
    """Lets any thread wake the thread that polls `reader`."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def wake(self) -> None:
        # A full pipe has woken the thread already, and a closed pipe has no thread to wake.
        with suppress(OSError):
            self._writer.send(b"!")

    def drain(self) -> None:
        self.reader.recv(65536)

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


def no_answer_error(addresses: str, timeout: float) -> ServerUnavailableError:
    return ServerUnavailableError(
        f"No server has answered at {addresses} for {timeout:g} seconds. "
        "Start one with `feedline serve`, check the address, or raise the timeout."
    )
