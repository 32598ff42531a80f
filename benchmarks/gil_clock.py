"""The time for which another Python process holds the GIL, as counted by gil_clock.c."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import build_shim

# Three threads take turns at Python code, which holds the GIL, and at hashing and sleeping, which
# do not. Each thread times its Python code, and the process prints the sum.
KNOWN_LOAD = """
import hashlib, time
from concurrent.futures import ThreadPoolExecutor

def work(data):
    began = time.thread_time()
    for _ in range(200_000):
        pass
    seconds = time.thread_time() - began
    hashlib.sha256(data).digest()
    time.sleep(0.001)
    return seconds

with ThreadPoolExecutor(3) as threads:
    data = bytes(8_000_000)
    print(flush=True)
    input()
    print(sum(threads.map(work, [data] * 100)), flush=True)
    input()
"""
TOLERANCE = 0.1


class GilClock:
    """Start the process with `prefix` before its command, and make it run `prelude` first."""

    def __init__(self, scratch: Path) -> None:
        self._totals = scratch / "gil_totals"
        np.zeros(3, np.int64).tofile(self._totals)
        library = str(build_shim("gil_clock", scratch))
        self.prefix = ["env", f"LD_PRELOAD={library}"]
        start = f"ctypes.PyDLL({library!r}).start_gil_clock({bytes(self._totals)!r})"
        self.prelude = f"import ctypes; assert {start} == 0, 'the GIL was not found'"

    def read(self) -> np.ndarray:
        """The holders' CPU seconds, the elapsed seconds, and how often the GIL was taken."""
        return np.fromfile(self._totals, np.int64) / [1e9, 1e9, 1]

    def check(self) -> float:
        """Measure a known load, and return the reading as a fraction of the right answer."""
        command = [*self.prefix, sys.executable, "-c", self.prelude + KNOWN_LOAD]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, text=True) as process:
            process.stdout.readline()
            before = self.read()
            print(file=process.stdin, flush=True)
            expected = float(process.stdout.readline())
            fraction = (self.read() - before)[0] / expected
            print(file=process.stdin, flush=True)
        if abs(fraction - 1) > TOLERANCE:
            sys.exit(f"The GIL clock is wrong on this Python: it read {fraction:.0%} of a load.")
        return fraction
