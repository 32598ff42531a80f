"""One GPU's process as the supervisor sees it: starting, watching, restarting and stopping it."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from feedline_protocol.backoff import Backoff
from feedline_server.monitoring.status import GPU_LOST_EXIT_STATUS, counters_of
from feedline_server.net.supervisor_link import Assignment, Reply, Report, receive, send

log = logging.getLogger("feedline")

_STUCK_SECONDS = 10
_KILL_STUCK_SECONDS = 60
_START_TIMEOUT_SECONDS = 600
# A process that fails sooner than this has not recovered, so its next pause is longer.
_RECOVERED_SECONDS = 60
_EXIT_WAIT_SECONDS = 5

# PR_SET_PDEATHSIG makes the kernel send SIGKILL when the supervisor dies, however it dies. The
# working folder is removed from sys.path, or a user's queue.py would shadow Python's.
_PROGRAM = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
sys.path[:] = filter(None, sys.path)
if os.getppid() == int(sys.argv[1]):
    from feedline_server.supervisor.child import main
    main(int(sys.argv[2]))
"""


class SupervisedProcess:
    """Use it only on the main thread: the kernel kills a process when its parent thread ends."""

    def __init__(self, assignment: Assignment, reply: Callable[[], Reply]) -> None:
        self.gpu = assignment.gpu
        self.status: dict[str, Any] | None = None
        """The running process's latest status. None until it serves."""
        self.has_served = False
        self.error: str | None = None
        """Why the last process ended. None once its successor serves."""
        self.restarts = 0
        self.earlier_counters: Counter[str] = Counter()
        """What the earlier processes of this GPU had counted, so that totals never fall."""
        self._assignment, self._reply = assignment, reply
        self._process: subprocess.Popen[bytes] | None = None
        self._report = Report()
        self._backoff = Backoff()
        self._pause = self._silent_seconds = self._serving_seconds = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def state(self) -> str:
        if self.status is None:
            return "starting" if self.is_running else "down"
        if self._silent_seconds > _STUCK_SECONDS:
            return "stuck"
        return "draining" if self.status["draining"] else "serving"

    def describe(self) -> dict[str, Any]:
        return {
            "gpu": self.gpu,
            "state": self.state,
            "pid": self._process and self._process.pid,
            "restarts": self.restarts,
            "samples_per_second": self.status["samples_per_second"] if self.status else 0.0,
            "error": self.error,
        }

    def start(self) -> None:
        ours, theirs = Pipe()
        self._report, self._silent_seconds, self._serving_seconds = Report(), 0.0, 0.0
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(os.getpid()), str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=sys.stderr,
                    pass_fds=[theirs.fileno(), *self._assignment.listeners.values()],
                    # Keeps Ctrl-C from the process, and lets `kill` reach its subprocesses.
                    start_new_session=True,
                )
        except OSError as error:
            ours.close()
            self._record_failure(f"could not be started: {error.strerror}.")
        else:
            self._link_thread = threading.Thread(target=self._talk, args=(ours,), daemon=True)
            self._link_thread.start()

    def watch(self, seconds: float) -> None:
        """Notice a new status, the process's end, or a hang. `seconds` have passed meanwhile."""
        if self._process is None:
            self._pause -= seconds
        elif (exit_status := self._process.poll()) is not None:
            self.kill()
            self._link_thread.join(1)
            self._record_failure(self._describe_exit(exit_status))
        elif (status := self._report.status) != self.status:
            # A status holds the uptime, so it changes for as long as the event loop runs.
            self.status, self.has_served, self.error = status, True, None
            self._silent_seconds = 0.0
            self._serving_seconds += seconds
        else:
            self._silent_seconds += seconds
            limit = _KILL_STUCK_SECONDS if self.status else _START_TIMEOUT_SECONDS
            if self._silent_seconds - seconds <= limit < self._silent_seconds:
                log.warning("Killing the process of GPU %d, which is stuck", self.gpu)
                self.kill()

    def restart_if_due(self) -> None:
        if self._process is None and self._pause <= 0:
            self.restarts += 1
            self.start()

    def interrupt_drain(self) -> None:
        if self._process is not None:
            # A server stops draining at its second signal. Equal signals could be merged.
            self._process.send_signal(signal.SIGINT)
            self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the process, and any subprocess that it has left behind."""
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._process is not None:
            # A process that is stuck in a driver or on storage outlives even SIGKILL.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_WAIT_SECONDS)

    def _talk(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            send(connection, self._assignment)
            while True:
                report = receive(connection, Report)
                if self._report.error is None:
                    self._report = report
                send(connection, self._reply())

    def _describe_exit(self, status: int) -> str:
        if self._report.error:
            return f"failed: {self._report.error}"
        if status == GPU_LOST_EXIT_STATUS:
            return "lost its GPU."
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})."
        return f"ended with status {status}."

    def _record_failure(self, what_happened: str) -> None:
        if status := self._report.status:
            self.earlier_counters.update(counters_of(status))
        if self._serving_seconds > _RECOVERED_SECONDS:
            self._backoff.reset()
        self._process = self.status = None
        self._pause = self._backoff.next_pause()
        self.error = f"The process of GPU {self.gpu} {what_happened}"
        if self.has_served and not self._reply().should_stop:
            log.warning("%s It is started again in %g seconds.", self.error, self._pause)
