"""Real `feedline serve` processes."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import zmq

from feedline_protocol import framing, messages

FEEDLINE = [sys.executable, "-m", "feedline_server"]


class Server:
    """Listens on a free loopback port, unless `bind` says otherwise. A restart keeps the port."""

    def __init__(self, root, *flags, bind="tcp://127.0.0.1:*", prefix=()):
        self.address = bind
        self._command = [*prefix, *FEEDLINE, "serve", "--root", str(root), *map(str, flags)]
        if "--device" not in flags:
            self._command += ["--device", "cpu"]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, "--bind", self.address],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        with self.process.stdout as output:
            # Closing the pipe before the last address is printed would kill the server.
            binds = sum(str(word).startswith("--bind") for word in self.process.args)
            lines = [output.readline() for _ in range(binds)]
        assert all(line.startswith("feedline ready on ") for line in lines), self.log()
        self.address = lines[0].split()[-1]

    def log(self):
        return self._log.read_text()

    def status(self):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger, socket.rcvtimeo = 0, 20_000
            socket.connect(self.address)
            socket.send_multipart(framing.encode(messages.Status(1)))
            return framing.decode_reply(socket.recv_multipart()).status

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        self.process.wait(30)
        self._folder.cleanup()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
