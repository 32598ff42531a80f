"""The server that a process starts for its own loaders."""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from feedline._distributed.ranks import Ranks
from feedline._transport.server_output import relay_output
from feedline_protocol.attachments import attachments
from feedline_protocol.code import OWNER_FILE, Owner
from feedline_protocol.errors import ServerError, error_named
from feedline_protocol.recipe import Recipe

_MAX_SOCKET_PATH_BYTES = 107
_MAX_CONSECUTIVE_RESTARTS = 5
_START_TIMEOUT_SECONDS = 300
_START_NOTICE_SECONDS = 20
_STOP_TIMEOUT_SECONDS = 5
_LAST_OUTPUT_SECONDS = 1

# Remove the working folder from sys.path, or a trainer's own queue.py would shadow Python's.
_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from feedline_server.private import main; main(sys.argv[-1])"
)

_lock = threading.RLock()
_running: list["PrivateServer"] = []


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _describe_owner() -> Owner:
    try:
        working_folder = os.getcwdb()
    except FileNotFoundError:
        working_folder = b"/"
    path = [os.path.join(working_folder, os.fsencode(entry)) for entry in sys.path]
    modules = [name for name in list(sys.modules) if name.isidentifier()]
    return Owner(path, working_folder, dict(os.environb), modules)


class PrivateServer:
    """A server subprocess that this process's loaders share. The last `release` stops it."""

    @classmethod
    def acquire(cls, options: dict[str, Any], node: Ranks, gpu: str | None) -> "PrivateServer":
        """Share a running server that has these options, or start one.

        `node` holds this process's local rank and the number of ranks that share its CPU cores.
        `gpu` is the UUID of the trainer's GPU, which is the default for the server.
        """
        with _lock:
            matching = (server for server in _running if server._suits(options, gpu))
            if (server := next(matching, None)) is None:
                server = cls(options, node, gpu)
                _running.append(server)
            server._users += 1
            return server

    def __init__(self, options: dict[str, Any], node: Ranks, gpu: str | None) -> None:
        if sys.platform != "linux":
            raise ServerError("Servers run on Linux. Start one there, and pass its address.")
        self._options = options
        self._node = node
        self._gpu = gpu
        self._users = 0
        self._restarts = 0
        self._file_users: Counter[str] = Counter()
        is_short = len(os.fsencode(tempfile.gettempdir())) < _MAX_SOCKET_PATH_BYTES - 30
        # Only this user can enter the folder, so nobody else can reach the socket or add a pickle.
        self._folder = tempfile.mkdtemp(prefix="feedline-", dir=None if is_short else "/tmp")
        self.address = f"ipc://{self._folder}/server"
        self._warnings_file = open(Path(self._folder, "warnings"), "a+b", buffering=0)  # noqa: SIM115
        self._warnings_lock = threading.RLock()
        self._partial_line = b""
        self._seen_lines: set[bytes] = set()
        self._warnings: list[str] = []
        try:
            self._start()
        except BaseException:
            self._warnings_file.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def restart_if_dead(self) -> None:
        if self._process.poll() is None or not _lock.acquire(blocking=False):
            return
        try:
            status = self._process.poll()
            if status is None or not self._users:
                return
            if self._restarts >= _MAX_CONSECUTIVE_RESTARTS:
                raise ServerError(
                    f"The private server died {self._restarts + 1} times without sending a batch, "
                    f"most recently with status {status}. Check its output and the free memory."
                )
            self._restarts += 1
            with self._warnings_lock:
                self._warnings.append(
                    f"The private server ended with status {status}, and is started again."
                )
            self._start()
        finally:
            _lock.release()

    def take_warnings(self) -> list[str]:
        """The warnings from or about the server that no earlier call has returned."""
        with self._warnings_lock:
            if self._warnings_file.closed:
                return []
            written = self._partial_line + self._warnings_file.read()
            *lines, self._partial_line = written.split(b"\n")
            for line in lines:
                # A restarted server repeats its warnings.
                if line not in self._seen_lines:
                    self._seen_lines.add(line)
                    self._warnings.append(f"Private server: {line.decode(errors='replace')}")
            taken, self._warnings = self._warnings, []
            return taken

    def reset_restart_count(self) -> None:
        self._restarts = 0

    def hand_over(self, recipe: Recipe) -> list[str]:
        """Write the recipe's attachments, and what its code needs. Pass the result to `release`.

        Releases the server if that fails.
        """
        files = {each.file_name: each for each in attachments(recipe) if each.data is not None}
        owner = msgspec.msgpack.encode(_describe_owner())
        try:
            with _lock:
                self._file_users.update(files.keys())
                self._write(OWNER_FILE, lambda file: file.write(owner))
                for name, attachment in files.items():
                    if not Path(self._folder, name).exists():
                        self._write(name, attachment.write_to)
        except BaseException as error:
            self.release(files)
            if not isinstance(error, OSError):
                raise
            raise ServerError(
                f"Cannot write to the private server's folder, {self._folder}: {error.strerror}. "
                "Set TMPDIR to a folder with more space."
            ) from None
        return list(files)

    def release(self, files: Iterable[str] = ()) -> None:
        with _lock:
            for name in files:
                self._file_users[name] -= 1
                if not self._file_users[name]:
                    Path(self._folder, name).unlink(missing_ok=True)
            self._users -= 1
            if self._users:
                return
            _running.remove(self)
        self._process.terminate()
        try:
            self._process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill()
        self._relay.join(_LAST_OUTPUT_SECONDS)
        with self._warnings_lock:
            self._warnings_file.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        """The server never sees a part of the file."""
        partial = Path(self._folder, "partial")
        try:
            with partial.open("wb") as file:
                write(file)
            partial.replace(partial.with_name(name))
        finally:
            partial.unlink(missing_ok=True)

    def _suits(self, options: dict[str, Any], gpu: str | None) -> bool:
        """Empty `options` match any options, and no `gpu` matches any GPU."""
        follows_trainer = self._options.get("device", "auto") in ("auto", "gpu")
        return options in ({}, self._options) and (gpu in (None, self._gpu) or not follows_trainer)

    def _kill(self) -> None:
        self._process.kill()
        # A process that is stuck in a driver or on storage outlives even SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_TIMEOUT_SECONDS)

    def _start(self) -> None:
        settings = {
            "address": self.address,
            "folder": self._folder,
            "parent": os.getpid(),
            "options": self._options,
            "gpu": self._gpu,
            "local_rank": self._node.rank,
            "ranks_sharing_cores": self._node.world_size,
        }
        # A new process session keeps Ctrl-C from the server, so the trainer can still checkpoint.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, json.dumps(settings, default=str)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stderr is not None
        self._relay = relay_output(self._process.stderr)
        try:
            self._await_ready()
        except BaseException:
            self._kill()
            self._relay.join(_LAST_OUTPUT_SECONDS)
            raise

    def _await_ready(self) -> None:
        """Wait for the server's one line of JSON, which holds an error if it cannot start."""
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            poller = select.poll()
            poller.register(pipe)
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not poller.poll(1000 * _START_NOTICE_SECONDS):
                if time.monotonic() > deadline:
                    raise ServerError(
                        f"The private server did not start within {_START_TIMEOUT_SECONDS} "
                        "seconds. Run `feedline doctor` to check the driver and the packages."
                    )
                print("feedline: waiting for the private server to start", file=sys.stderr)
            line = pipe.readline()
        # A failed restart is left to `restart_if_dead`, which tries again.
        if not line and not self._restarts:
            raise ServerError("The private server did not start. See its output above.")
        report = json.loads(line or "{}")
        if "error" in report:
            raise error_named(*report["error"])
        # A later loader that names the GPU which the server has chosen can share the server.
        self._gpu = self._gpu or report.get("gpu")
