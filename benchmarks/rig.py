"""What the fault benchmarks share: servers as processes, a small data set, and digests."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from PIL import Image

from feedline import Batch

SERVER_HOST, CLIENT_HOST = "192.0.2.1", "192.0.2.2"


class Server:
    """A `feedline serve` process. It keeps its address over restarts."""

    def __init__(self, root: Path, address: str, *flags: str, prefix: Sequence[str] = ()) -> None:
        self.address = address
        self._command = [*prefix, sys.executable, "-m", "feedline_server", "serve", *flags]
        self._command += ["--root", str(root), "--device", "cpu", "--threads", "1"]
        self._command += ["--cache-dir", str(root / "cache")]
        self._log = root / "servers.log"
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            command = [*self._command, "--bind", self.address]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        assert self.process.stdout is not None
        with self.process.stdout as output:
            line = output.readline()
        if not line:
            raise RuntimeError(f"A server did not start:\n{self._log.read_text()[-2000:]}")
        self.address = line.split()[-1]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def write_photos(folder: Path, count: int) -> Path:
    """Small JPEGs in four class folders."""
    random = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index % 4}" / f"{index:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((64 + index % 50, 64 + index % 31), Image.Resampling.BICUBIC).save(path)
    return folder


def digests(batch: Batch) -> list[tuple[int, int, str]]:
    """For each row: its epoch, its id, and a digest of its pixels and label."""
    return [
        (batch.epoch, int(id), hashlib.sha1(image.tobytes() + label.tobytes()).hexdigest()[:16])
        for id, image, label in zip(batch.ids, batch["image"], batch["label"], strict=True)
    ]


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def run_on_two_hosts(script: str, data: Path, *flags: str) -> int:
    """Serve `data` in one network namespace, and run `script --train ADDRESS NAMESPACE` in another.

    They are joined only to each other, by a link named "wire", and are removed afterwards.
    """
    server_space, client_space = (f"feedline-{os.getpid()}-{side}" for side in ("server", "client"))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for space in (server_space, client_space):
            ip("netns", "add", space)
            stack.callback(ip, "netns", "delete", space)
        peer = ("peer", "name", "wire", "netns", client_space)
        ip("-n", server_space, "link", "add", "name", "wire", "type", "veth", *peer)
        for space, host in ((server_space, SERVER_HOST), (client_space, CLIENT_HOST)):
            ip("-n", space, "address", "add", f"{host}/30", "dev", "wire")
            ip("-n", space, "link", "set", "wire", "up")
        enter = ("ip", "netns", "exec")
        address, flags = f"tcp://{SERVER_HOST}:5600", ("--insecure", "--root", str(data), *flags)
        with closing(Server(scratch, address, *flags, prefix=[*enter, server_space])):
            client = [sys.executable, script, "--train", address, server_space]
            return subprocess.run([*enter, client_space, *client], check=False).returncode
