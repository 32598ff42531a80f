"""A client and a server on two simulated hosts. Run it as root, with iproute2 installed.

`python benchmarks/two_hosts.py bytes PHOTOS` compares the bytes that cross the link with those of
float32 batches. The exit status is 1 if they are more than a quarter, or if a value differs.

`python benchmarks/two_hosts.py cut-link` cuts and restores the link while the client trains. The
exit status is 1 if a batch differs from an undisturbed run.

The hosts are two network namespaces that are connected only to each other, and removed afterwards.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
from harness import Server, digests, write_photos

from feedline import Loader, ServerUnavailableError, presets

SERVER_HOST, CLIENT_HOST = "192.0.2.1", "192.0.2.2"
# Allows for TCP and message headers, and the labels.
OVERHEAD_ALLOWED = 1.02
# Shorter than both timeouts, longer than the server's, and longer than the client's too.
CUT_SECONDS = (1, 8, 35)
SERVER_TIMEOUT = 5
CLIENT_TIMEOUT = 25
BATCHES_BETWEEN_CUTS = 20


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def run_on_two_hosts(case: str, data: Path, *flags: str) -> int:
    """Serve `data` in one namespace, and run this script as the client in the other."""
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
            client = [sys.executable, __file__, case, "--client", address, server_space]
            return subprocess.run([*enter, client_space, *client], cwd=data, check=False).returncode


def fetch_epoch(address: str, compact: bool | None) -> tuple[int, list[object]]:
    recipe = presets.imagenet_train(Path.cwd(), batch_size=64)
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_recv
    with Loader(recipe, address, compact=compact, prefetch=0) as loader:
        rows: list[object] = [digests(batch) for batch in loader]
    return psutil.net_io_counters(pernic=True)["wire"].bytes_recv - before, rows


def measure_bytes(address: str) -> int:
    (compact, rows), (full, expected) = fetch_epoch(address, None), fetch_epoch(address, False)
    print(f"by default {compact:,} bytes; as float32 {full:,}: {compact / full:.1%}")
    print("the values are the same" if rows == expected else "THE VALUES DIFFER")
    return int(rows != expected or compact > OVERHEAD_ALLOWED * full / 4)


def train_through_cuts(address: str, server_space: str) -> int:
    recipe = presets.imagenet_train(Path.cwd() / "photos", batch_size=8, size=64)
    loader = Loader(recipe, address, repeat=None, timeout=CLIENT_TIMEOUT)
    batches = iter(loader)
    got = [digests(batch) for batch in itertools.islice(batches, BATCHES_BETWEEN_CUTS)]
    for seconds in CUT_SECONDS:
        ip("-n", server_space, "link", "set", "wire", "down")
        restore = threading.Timer(seconds, ip, ["-n", server_space, "link", "set", "wire", "up"])
        restore.start()
        restored_at, goal, errors = time.monotonic() + seconds, len(got) + BATCHES_BETWEEN_CUTS, 0
        while len(got) < goal:
            try:
                got.append(digests(next(batches)))
            except ServerUnavailableError:
                if time.monotonic() > restored_at + CLIENT_TIMEOUT:
                    raise
                batches, errors = iter(loader), errors + 1
        late = time.monotonic() - restored_at
        print(f"cut for {seconds} s: {errors} timeout(s), resumed {late:.1f} s after its end")
    undisturbed = map(digests, Loader(recipe, address, repeat=None))
    different = sum(batch != expected for batch, expected in zip(got, undisturbed, strict=False))
    print(f"{len(got)} batches, of which {different} differ from an undisturbed run")
    return int(different > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["bytes", "cut-link"])
    parser.add_argument("photos", nargs="?", type=Path, help="needed for bytes")
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.case == "bytes":
        if flags.client:
            return measure_bytes(flags.client[0])
        if flags.photos is None:
            parser.error("give a folder of photos")
        return run_on_two_hosts(flags.case, flags.photos.resolve())
    if flags.client:
        return train_through_cuts(*flags.client)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder) / "photos", 200)
        return run_on_two_hosts(flags.case, Path(folder), "--client-timeout", str(SERVER_TIMEOUT))


if __name__ == "__main__":
    sys.exit(main())
