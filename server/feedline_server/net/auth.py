"""CURVE authentication from a folder that holds `server.key` and a `NAME.pub` per client."""

import errno
import logging
import os
import re
from pathlib import Path

import zmq
from zmq.utils import z85

from feedline_protocol import keys
from feedline_protocol.errors import AccessError

log = logging.getLogger("feedline")


class Keyring:
    def __init__(self, folder: Path, server_key: keys.ServerKey | None = None) -> None:
        """With `server_key`, the server's key file is not read."""
        self._server_key = server_key
        self.folder = folder
        self.server_path = folder / "server.key"

    def server_key(self) -> keys.ServerKey:
        if self._server_key is not None:
            return self._server_key
        try:
            return keys.decode_key(self.server_path.read_bytes(), keys.ServerKey, self.server_path)
        except OSError as error:
            raise AccessError(
                f"Cannot read {self.server_path}: {error.strerror}. "
                f"Create it with `feedline keygen {self.folder}`."
            ) from None

    def own_client_key(self) -> keys.ClientKey:
        """The server's key pair as a client key, so a health check needs no key of its own."""
        own = self.server_key()
        return keys.ClientKey(public=own.public, secret=own.secret, server_public=own.public)

    def allows(self, public: bytes) -> bool:
        """Reads the folder on every call, so adding or removing a client needs no restart."""
        offered = z85.encode(public).decode()
        for path in (path for path in self.folder.iterdir() if path.suffix == ".pub"):
            try:
                if keys.decode_key(path.read_bytes(), keys.AllowedClient, path).public == offered:
                    return True
            except (OSError, AccessError) as error:
                if isinstance(error, OSError) and error.errno == errno.EMFILE:
                    raise
                log.warning("Ignoring a client's key: %s", error)
        return False

    def add_client(self, name: str) -> Path:
        """Returns the key file to give to the client. Creates the server's key if it is missing."""
        if name == self.server_path.stem:
            raise AccessError(
                f"The name {name!r} is reserved for the server's own key, {self.server_path.name}. "
                "Choose another name with --client."
            )
        if not re.fullmatch(r"\w[\w.@-]*", name):
            raise AccessError(
                f"{name!r} is not a valid client name. Use letters, digits, '-' or '.'."
            )
        private, allowed = self.folder / f"{name}.key", self.folder / f"{name}.pub"
        if private.exists() or allowed.exists():
            raise AccessError(
                f"{self.folder} already has a key for {name!r}. Choose another name with "
                "--client, or delete that client's .key and .pub files."
            )
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.server_path.exists():
                public, secret = map(bytes.decode, zmq.curve_keypair())
                write_key(self.server_path, keys.ServerKey(public=public, secret=secret))
            public, secret = map(bytes.decode, zmq.curve_keypair())
            server = self.server_key().public
            write_key(private, keys.ClientKey(public=public, secret=secret, server_public=server))
            write_key(allowed, keys.AllowedClient(public=public))
        except OSError as error:
            raise AccessError(f"Cannot write keys to {self.folder}: {error.strerror}.") from None
        return private


class ZapAuthenticator:
    """Tells ZeroMQ at each handshake whether the client's key is allowed (the ZAP protocol)."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], keyring: Keyring) -> None:
        self._keyring = keyring
        self._own_key: bytes = z85.decode(keyring.server_key().public.encode())
        self.socket: zmq.Socket[bytes] = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def handle_request(self) -> None:
        version, id, _, address, _, mechanism, *credentials = self.socket.recv_multipart()
        try:
            is_allowed = mechanism == b"CURVE" and (
                credentials[0] == self._own_key or self._keyring.allows(credentials[0])
            )
            status = b"200" if is_allowed else b"400"
        except OSError as error:
            log.warning("Cannot read the keys: %s", error)
            # Status 300 is a temporary error, so the client retries. 400 means the key is refused.
            status = b"300" if error.errno == errno.EMFILE else b"400"
        if status == b"400":
            log.warning("Refused an unknown key from %s", address.decode(errors="replace"))
        self.socket.send_multipart([version, id, status, b"", b"", b""])


def write_key(path: Path, key: keys.KeyFile) -> None:
    """Never overwrites a file. Only the owner can read the new file."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(keys.encode_key(key))
