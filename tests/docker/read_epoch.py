"""Prints a digest of each batch of one epoch. `.ci/containers` runs this in a client's container.

Before batches 8 and 32 it waits for a line of input, so that the server can be killed there.
"""

import hashlib
import sys

import feedline

recipe = feedline.presets.imagenet_train(".", batch_size=8)
# Keeping the batches keeps their shared memory, which then counts towards the server's limit.
kept = []
# The default prefetch grows with the server's cores, and could finish the epoch before a kill.
with feedline.Loader(recipe, prefetch=4, timeout=300) as loader:
    for number, batch in enumerate(loader):
        if number in (8, 32):
            sys.stdin.readline()
        kept.append(batch)
        digest = hashlib.sha256(batch["image"].tobytes() + batch["label"].tobytes())
        print(number, digest.hexdigest(), flush=True)
    print("transports:", sorted(loader.stats()["batches_by_transport"]), file=sys.stderr)
