"""The link between a client and its server is cut and restored. No sample may be harmed.

Usage, as root and with iproute2: python benchmarks/cut_link.py. It makes two network namespaces
that are joined only to each other, and removes them. The exit status is 1 if a batch differs.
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

from rig import Server, digests, write_photos

from feedline import Loader, ServerUnavailableError, presets

# A blip, one that outlasts the server's patience, and one that outlasts the client's too.
CUT_SECONDS = (1, 8, 35)
SERVER_PATIENCE = 5
CLIENT_PATIENCE = 25
BATCHES_BETWEEN_CUTS = 20
SERVER_HOST, CLIENT_HOST = "192.0.2.1", "192.0.2.2"


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def train(address: str, server_space: str) -> int:
    recipe = presets.imagenet_train("photos", batch_size=8, size=64)
    loader = Loader(recipe, address, repeat=None, timeout=CLIENT_PATIENCE)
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
                if time.monotonic() > restored_at + CLIENT_PATIENCE:
                    raise
                batches, errors = iter(loader), errors + 1
        late = time.monotonic() - restored_at
        print(f"cut for {seconds} s: {errors} timeout(s), going again {late:.1f} s after its end")
    undisturbed = map(digests, Loader(recipe, address, repeat=None))
    different = sum(mine != due for mine, due in zip(got, undisturbed, strict=False))
    print(f"{len(got)} batches, of which {different} differ from an undisturbed run")
    return int(different > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    if inside := parser.parse_args().train:
        return train(*inside)
    server_space, client_space = (f"feedline-{os.getpid()}-{side}" for side in ("server", "client"))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_photos(folder / "photos", 200)
        for space in (server_space, client_space):
            ip("netns", "add", space)
            stack.callback(ip, "netns", "delete", space)
        peer = ("peer", "name", "wire", "netns", client_space)
        ip("-n", server_space, "link", "add", "name", "wire", "type", "veth", *peer)
        for space, host in ((server_space, SERVER_HOST), (client_space, CLIENT_HOST)):
            ip("-n", space, "address", "add", f"{host}/30", "dev", "wire")
            ip("-n", space, "link", "set", "wire", "up")
        flags = ("--insecure", "--client-timeout", str(SERVER_PATIENCE))
        enter = ("ip", "netns", "exec")
        server = Server(folder, f"tcp://{SERVER_HOST}:5600", *flags, prefix=[*enter, server_space])
        with closing(server):
            client = [sys.executable, __file__, "--train", server.address, server_space]
            return subprocess.run([*enter, client_space, *client], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
