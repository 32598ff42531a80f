"""The link between a client and its server is cut and restored. No sample may be harmed.

Usage, as root and with iproute2: python benchmarks/cut_link.py. It makes two network namespaces
that are joined only to each other, and removes them. The exit status is 1 if a batch differs.
"""

import argparse
import itertools
import sys
import tempfile
import threading
import time
from pathlib import Path

from rig import digests, ip, run_on_two_hosts, write_photos

from feedline import Loader, ServerUnavailableError, presets

# A blip, one that outlasts the server's patience, and one that outlasts the client's too.
CUT_SECONDS = (1, 8, 35)
SERVER_PATIENCE = 5
CLIENT_PATIENCE = 25
BATCHES_BETWEEN_CUTS = 20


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
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder) / "photos", 200)
        return run_on_two_hosts(__file__, Path(folder), "--client-timeout", str(SERVER_PATIENCE))


if __name__ == "__main__":
    sys.exit(main())
