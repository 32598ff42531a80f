"""Print the batches of a folder of images in aspect-ratio buckets, and resume on more ranks.

python examples/aspect_buckets.py photos
"""

import argparse
from itertools import islice

from feedline import Field, Loader, Recipe, ops

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", help="a folder, list file or shards")
parser.add_argument("--server")
parser.add_argument("--side", type=int, default=512, help="of the square bucket")
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()

image = [
    ops.Decode(),
    ops.AspectBuckets(ops.aspect_sizes(args.side, step=args.side // 8), random_crop=True),
    ops.Normalize(mean=0.5, std=0.5),
    ops.Layout("CHW"),
]
recipe = Recipe(args.data, [Field("image", image)], batch_size=args.batch_size, shuffle=True)


def run(world_size, state=None, steps=None):
    """Runs the ranks one after another. In training, each is a process and finds its own rank."""
    for rank in range(world_size):
        with Loader(recipe, args.server, rank=rank, world_size=world_size) as loader:
            if state:
                loader.load_state_dict(state)
            for batch in islice(loader, steps):
                print(f"rank {rank} of {world_size}: {batch['image'].shape} {batch.ids.tolist()}")
            saved = loader.state_dict()
    return saved


run(world_size=3, state=run(world_size=2, steps=1))
