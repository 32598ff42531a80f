"""Train a small Keras classifier on batches from Feedline, and resume it from a checkpoint.

python examples/train_keras.py photos --checkpoint runs/first

Runs on any of Keras's back ends. Without --server, the data set starts a private server.
"""

import argparse
import json
from pathlib import Path

import keras

import feedline.keras
from feedline import presets


def small_network(size, classes):
    layers = [keras.layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (16, 32)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(classes)]
    model = keras.Sequential([keras.Input((size, size, 3)), *layers, *head])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2), loss, metrics=["accuracy"])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="class folders, a list file or TFRecord shards")
    parser.add_argument("--server")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--classes", type=int, help="for TFRecord, which does not store the count")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    args = parser.parse_args()

    shared = {"batch_size": args.batch_size, "size": args.size, "layout": "HWC"}
    recipes = (
        presets.imagenet_train(args.source, **shared),
        presets.imagenet_eval(args.source, resize=args.size, **shared),
    )
    train, evaluation = (
        feedline.keras.dataset(recipe, args.server, output=("image", "label")) for recipe in recipes
    )
    classes = args.classes or train.loader.num_classes
    if classes is None:
        parser.error("this source does not say how many classes it has; pass --classes")

    keras.utils.set_random_seed(0)
    model = small_network(args.size, classes)
    state = feedline.keras.LoaderState(train)
    callbacks = [state]
    if args.checkpoint:
        model_file, state_file = args.checkpoint / "model.keras", args.checkpoint / "loader.json"
        args.checkpoint.mkdir(parents=True, exist_ok=True)
        if state_file.exists():
            model = keras.models.load_model(model_file)
            train.load_state_dict(json.loads(state_file.read_text()))

        def save(epoch, logs):
            model.save(model_file)
            state_file.write_text(json.dumps(state.state_dict()))

        callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=save))

    first_epoch = train.loader.epoch
    model.fit(
        train,
        initial_epoch=first_epoch,
        epochs=args.epochs,
        callbacks=callbacks,
        shuffle=False,
        verbose=2,
    )
    scores = model.evaluate(evaluation, verbose=0, return_dict=True)
    print(f"accuracy on whole training images {scores['accuracy']:.3f}")


if __name__ == "__main__":
    main()
