"""Code that several benchmarks share: arguments, a server, a scratch folder and small data."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from feedline import Batch, FeedlineError

SERVE = "import runpy; runpy.run_module('feedline_server', run_name='__main__')"


class Server:
    """A `feedline serve` process. It keeps its address across restarts.

    `prefix` goes before the command, and `prelude` is Python code that the process runs first.
    """

    def __init__(
        self, root: Path, address: str, *flags: str, prefix: Sequence[str] = (), prelude: str = ""
    ) -> None:
        self.address = address
        program = ["-c", f"{prelude}\n{SERVE}"] if prelude else ["-m", "feedline_server"]
        self._command = [*prefix, sys.executable, *program, "serve"]
        self._command += ["--root", str(root), "--device", "cpu", "--threads", "1"]
        self._command += ["--cache-dir", str(root / "cache"), *flags]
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


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Servers that start from now on keep their cache there."""
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        os.environ["FEEDLINE_CACHE_DIR"] = f"{folder}/cache"
        yield Path(folder)


def build_shim(name: str, folder: Path) -> Path:
    """Compile a C file of this folder into a library for LD_PRELOAD."""
    library, source = folder / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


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


def rounds_parser(description: str, rounds: int, seconds: float = 1.0) -> argparse.ArgumentParser:
    """The arguments of a benchmark that times loaders on photos, in alternating rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("photos", type=os.path.abspath, help="class folders")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seconds", type=float, default=seconds, help="length of a round")
    return parser


def exit_with(main: Callable[[], int]) -> None:
    """Exit with the status that `main` returns, or with the message of a Feedline error."""
    try:
        sys.exit(main())
    except FeedlineError as error:
        sys.exit(str(error))
