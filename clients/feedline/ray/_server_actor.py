"""The Ray actor that runs one `feedline serve` process. The process ends when the actor does."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from feedline._transport.query import fetch_status
from feedline_protocol.errors import FeedlineError, ServerError
from feedline_protocol.keys import ClientKey

_READY_PREFIX = "feedline ready on "
_ERROR_CONTEXT_LINES = 5
_STATUS_TIMEOUT_SECONDS = 5.0

# Ray kills actors without notice, so this script asks the kernel (PR_SET_PDEATHSIG) to send the
# server SIGKILL when its parent thread, the actor's main thread, exits.
_LAUNCHER = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.executable, [sys.executable, "-m", "feedline_server", "serve", *sys.argv[2:]])
"""


class ServerActor:
    def start(self, flags: list[str], key_files: Mapping[str, bytes]) -> str:
        """Start the server, and return its address once it is ready."""
        self._folder = Path(tempfile.mkdtemp(prefix="feedline-"))
        for name, content in key_files.items():
            (self._folder / name).write_bytes(content)
        access = f"--keys={self._folder}" if key_files else "--insecure"
        self._process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCHER, str(os.getpid()), access, *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # This folder has no Python modules that the server could import by mistake.
            cwd=self._folder,
            text=True,
            errors="replace",
        )
        self._last_lines: deque[str] = deque(maxlen=_ERROR_CONTEXT_LINES)
        address = self._forward_output()
        # The server has read its key by now, and a killed actor must leave no secret on disk.
        (self._folder / "server.key").unlink(missing_ok=True)
        if address is None:
            raise self._exit_error()
        threading.Thread(target=self._forward_output, daemon=True).start()
        return address

    def check(self) -> None:
        """Raise if the server has ended. A supervisor from release 0.1.0 calls this too."""
        if self._process.poll() is not None:
            raise self._exit_error()

    def count_clients(self, address: str, key: ClientKey | None) -> int | None:
        """Return None if the server does not answer, and raise if it has ended."""
        self.check()
        try:
            return len(fetch_status(address, key, _STATUS_TIMEOUT_SECONDS)["clients"])
        except FeedlineError:
            return None

    def stop(self) -> None:
        """Stop the server, which first answers its open requests within its --drain-timeout."""
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _forward_output(self) -> str | None:
        """Copy the server's output to Ray's log, until the server prints its address or ends."""
        for line in self._process.stdout or ():
            if line.startswith(_READY_PREFIX):
                return line.removeprefix(_READY_PREFIX).strip()
            self._last_lines.append(line)
            print(line, end="", file=sys.stderr, flush=True)
        return None

    def _exit_error(self) -> ServerError:
        status = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        output = "".join(self._last_lines.copy()).strip()
        return ServerError(f"The process ended with status {status}. Its last output:\n{output}")
