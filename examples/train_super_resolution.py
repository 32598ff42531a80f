"""Train a small network to enlarge images, from a folder of inputs and a folder of targets.

python examples/train_super_resolution.py small large --scale 2
"""

import argparse

import torch
from torch import nn

from feedline import presets
from feedline.torch import Loader


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images")
    parser.add_argument("targets")
    parser.add_argument("--server")
    parser.add_argument("--scale", type=int, default=2)
    parser.add_argument("--size", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    recipe = presets.paired(
        args.images,
        targets=args.targets,
        scale=args.scale,
        size=args.size,
        batch_size=args.batch_size,
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3 * args.scale**2, 1), nn.PixelShuffle(args.scale))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with Loader(recipe, args.server, output=("image", "target")) as loader:
        for epoch in range(args.epochs):
            for images, targets in loader:
                loss = nn.functional.mse_loss(model(images), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch} PSNR {-10 * loss.log10():.1f}")


if __name__ == "__main__":
    main()
