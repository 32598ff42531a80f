"""The actor that runs one `feedline serve`, and takes it along when it ends."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from feedline_protocol.errors import ServerError

_READY = "feedline ready on "
_LINES_IN_AN_ERROR = 5

# Ray kills actors without notice, so the kernel must end the server (PR_SET_PDEATHSIG, SIGKILL).
# It does so when the starting thread ends: an actor's methods run on its main thread.
_TIED_TO_PARENT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.executable, [sys.executable, "-m", "feedline_server", "serve", *sys.argv[2:]])
"""


class Keeper:
    def start(self, flags: list[str], key_files: Mapping[str, bytes]) -> str:
        """The server's address, once it serves."""
        self._folder = Path(tempfile.mkdtemp(prefix="feedline-"))
        for name, content in key_files.items():
            (self._folder / name).write_bytes(content)
        access = f"--keys={self._folder}" if key_files else "--insecure"
        self._process = subprocess.Popen(
            [sys.executable, "-c", _TIED_TO_PARENT, str(os.getpid()), access, *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Where there is nothing to import by mistake.
            cwd=self._folder,
            text=True,
            errors="replace",
        )
        self._last_lines: deque[str] = deque(maxlen=_LINES_IN_AN_ERROR)
        address = self._pass_on_output()
        # The server has read it, and a killed actor must leave no secret on the disk.
        (self._folder / "server.key").unlink(missing_ok=True)
        if address is None:
            raise self._death()
        threading.Thread(target=self._pass_on_output, daemon=True).start()
        return address

    def check(self) -> None:
        if self._process.poll() is not None:
            raise self._death()

    def stop(self) -> None:
        """The server first answers what it has been asked, within its --drain-timeout."""
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _pass_on_output(self) -> str | None:
        """To Ray's log, until the server gives its address or ends."""
        for line in self._process.stdout or ():
            if line.startswith(_READY):
                return line.removeprefix(_READY).strip()
            self._last_lines.append(line)
            print(line, end="", file=sys.stderr, flush=True)
        return None

    def _death(self) -> ServerError:
        status = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        output = "".join(self._last_lines.copy()).strip()
        return ServerError(f"It ended with status {status}. Its last output:\n{output}")
