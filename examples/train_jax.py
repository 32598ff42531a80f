"""Train a small network in plain JAX, with each batch split over all devices.

python examples/train_jax.py photos
"""

import argparse

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from feedline import presets
from feedline.jax import Loader

WIDTH = 32
LEARNING_RATE = 0.1


def loss_of(weights, batch):
    kernel, dense = weights
    features = jax.nn.relu(jax.lax.conv(batch["image"], kernel, (2, 2), "SAME")).mean((2, 3))
    scores = jax.nn.log_softmax(features @ dense)
    return -jnp.take_along_axis(scores, batch["label"][:, None], axis=1).mean()


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), loss


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="class folders or any other source")
    parser.add_argument("--server")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    parser.add_argument("--size", type=int, default=64)
    args = parser.parse_args(arguments)

    recipe = presets.imagenet_train(args.source, batch_size=args.batch_size, size=args.size)
    sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    with Loader(recipe, args.server, sharding=sharding) as loader:
        kernel = 0.2 * jax.random.normal(jax.random.key(0), (WIDTH, 3, 3, 3))
        weights = (kernel, jnp.zeros((WIDTH, loader.num_classes)))
        for epoch in range(args.epochs):
            for batch in loader:
                weights, loss = train_step(weights, batch)
            print(f"epoch {epoch} loss {loss:.3f}")


if __name__ == "__main__":
    main()
