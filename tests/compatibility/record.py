"""Records a release: its public interface, and samples of everything that users store.

With the release checked out and the dev extra installed, run this from `tests/`:

    python -m compatibility.record compatibility/COMMIT

The tests run over every such folder. Never edit a folder or record it again with later code.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from compatibility import interface
from compatibility.recipes import (
    CAPTIONS,
    LIST,
    MASKS,
    PHOTOS,
    RECIPES,
    RECORDS,
    describe_loader,
    first_batch,
)
from compatibility.reports import describe_reports
from feedline import Loader
from feedline_protocol import framing
from feedline_protocol import messages as m
from feedline_protocol.finishing import Finishing
from support.batches import ids_of
from support.images import picture
from support.servers import FEEDLINE, Server
from support.tfrecords import write_shard

SERVER_TOML = """\
version = 1
root = ["."]
bind = ["tcp://127.0.0.1:*"]
keys = "keys"
insecure = false
socket_mode = "600"
device = "cpu"
engine = "tuned"
threads = 3
hw_decoder_load = 0.5
cache = "8MB"
share-window = "16MB"
cache_dir = "cache"
disk_cache = 0
shared_memory = "1GB"
socket_dir = ""
client_timeout = 90
drain_timeout = 2.5
metrics = 0
log_format = "json"
max_message_bytes = "1MB"
max_pixels = 1000000
max_record_bytes = "2MB"
max_batch_bytes = "64MB"
max_open_requests = 16
max_clients = 8
max_recipes = 8

[recipes.imagenet_train]
preset = "imagenet_train"
source = "data/photos"
batch_size = 4
size = 12
seed = 7

[recipes.simclr]
file = "recipes/simclr.toml"

[recipes.labels]
source = { type = "folder", path = "data/photos" }
fields = [{ name = "label" }]
"""
KEYS_NOTICE = "These are test keys. Their secrets are public, so never use them for a server.\n"

MESSAGES = [
    m.Hello(1, "trainer"),
    m.Open(2, RECIPES["imagenet_eval"].to_dict(), "data"),
    m.Fetch(3, framing.encode_rows(np.array([[1, 2, 3]])), (4,), True),
    m.Ping(4, (5,)),
    m.Cancel(3),
    m.Close(5),
    m.Status(6),
    m.Lookup(7, "train"),
    m.Welcome(1, 1024, 8, "@slots", b"token"),
    m.Opened(
        2,
        m.DatasetInfo(
            2, "ab", "cd", (m.FieldSpec("boxes", "float32", (None, 4), True),), (b"cat",), 1,
            ("a warning",), (1, 1), bytes(16),
        ),
        "tuned",
        4,
        {"image": Finishing("float16", True, (1.0,), (0.0,), bytes(512))},
    ),
    m.Progress(2, "listing", 1, 2),
    m.Pong(4),
    m.BatchReply(
        3,
        {
            "image": m.DenseColumn("uint8", (1, 2, 2), m.Buffer(slot=1)),
            "boxes": m.RaggedColumn("float32", ((2, 4),), (0,), m.Buffer(frame=0)),
            "title": m.TextColumn(["a cat"]),
        },
        bytes(8), [b"a.jpg"], (m.BadSample(0, 3, b"b.jpg", "empty"),), (2,), {"read": 0.5},
        ("a warning",), ("image",),
    ),
    m.StatusReply(6, {"draining": False}),
    m.Found(7, RECIPES["imagenet_eval"].to_dict()),
    m.Failure(8, "RecipeError", "what was wrong"),
]  # fmt: skip


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path, value):
    write(path, formatted(value) + "\n")


def formatted(value, indent=""):
    """JSON in which only long objects take several lines."""
    if len(text := json.dumps(value)) <= 160 or not isinstance(value, dict):
        return text
    inner = indent + " "
    lines = (f"{inner}{json.dumps(key)}: {formatted(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def write_data():
    lines, examples, captioned = ["file,label"], [], []
    for index in range(12):
        label, pixels = index // 6, picture(index, 20 + index, 34 - index)
        name = f"{('cat', 'dog')[label]}/{index:02}.{'png' if index % 4 == 3 else 'jpg'}"
        photo, mask = Path(PHOTOS, name), Path(MASKS, name).with_suffix(".png")
        for path, content in (photo, pixels), (mask, pixels.convert("L").point(lambda v: v // 64)):
            path.parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
        lines.append(f"photos/{name},{label}")
        boxes = 1 + index % 2
        corners = {"xmin": 0.125, "ymin": 0.25, "xmax": 0.5 + index / 32, "ymax": 0.75}
        examples.append(
            {
                "image/encoded": photo.read_bytes(),
                "image/object/class/label": list(range(boxes)),
                **{f"image/object/bbox/{side}": [at] * boxes for side, at in corners.items()},
                "tokens": list(range(1, 2 + index % 3)),
                "title": f"photo {index}".encode(),
            }
        )
        captioned.append(
            {
                "image": pixels.resize((6, 5)).tobytes(),
                "image_shape": [6, 5, 3],
                "caption": [index + number / 8 for number in range(6)],
                "caption_shape": [3, 2],
            }
        )
    write(LIST, "\n".join(lines) + "\n")
    write_shard(Path(RECORDS), examples)
    write_shard(Path(CAPTIONS), captioned)


def write_recipes():
    for name, recipe in RECIPES.items():
        write(f"recipes/{name}.toml", recipe.to_toml())
        write(f"recipes/{name}.json", recipe.to_json() + "\n")
        write(f"recipes/{name}.pickle", pickle.dumps(recipe))


def write_batches(engine, server):
    arrays = {
        f"{name}:{key}": array
        for name, recipe in RECIPES.items()
        for key, array in first_batch(recipe, server).items()
    }
    np.savez_compressed(f"batches-{engine}.npz", **arrays)


def saved_run(name, server, size=None, pickled=False, **options):
    """A state from the middle of an epoch, and the ids that the same loader went on to give."""
    recipe = pickle.loads(Path(f"recipes/{name}.pickle").read_bytes()) if pickled else RECIPES[name]
    with Loader(recipe, server, start_epoch=2, **options) as loader:
        loader.set_size(size)
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        rest = list(batches)
        shapes = {field: np.shape(rest[0][field]) for field in ("image",) if field in rest[0]}
        return {
            "recipe": name,
            "pickled": pickled,
            "options": options,
            "state": state,
            "shapes": shapes,
            "remaining": ids_of(rest),
            "next_epoch": ids_of(loader),
        }


def write_states(server):
    runs = {name: saved_run(name, server) for name in RECIPES}
    for rank in range(2):
        runs[f"rank {rank} of 2"] = saved_run("labels", server, rank=rank, world_size=2)
    runs["repeated"] = saved_run("imagenet_train", server, repeat=2)
    # An unpickled recipe encodes some of its defaults, which gives its states other digests.
    for name in ("imagenet_train", "simclr", "values"):
        runs[f"pickled {name}"] = saved_run(name, server, pickled=True)
    runs["resized"] = saved_run("imagenet_train", server, size=8)
    runs["batch_sampler"] = saved_run("imagenet_eval", server, batch_sampler=[[5, 1], [9], [0, 2]])
    write_json("states.json", runs)


def write_pickled_batch(server):
    with Loader(RECIPES["imagenet_eval"], server) as loader:
        write("batch.pickle", pickle.dumps(next(iter(loader))))


def made(name, kind=Loader, **options):
    # A loader stores its working folder. Keep this machine's path out of the pickle.
    with mock.patch("os.getcwd", return_value="/proc/self/cwd"):
        return kind(RECIPES[name], server_options={"device": "cpu"}, **options)


def write_pickled_loaders():
    """Loaders at several positions, and what each gave once it was unpickled."""
    import feedline.torch

    loaders = {
        "unused": made("labels", rank=1, world_size=2, repeat=2),
        "weighted": made("mixed_sources"),
        "resumed": made("imagenet_train", start_epoch=2),
        "sampler": made("labels", sampler=[5, 1, 9, 0]),
        "batch_sampler": made("labels", batch_sampler=[[5, 1, 9], [0]]),
        "torch": made("imagenet_eval", feedline.torch.Loader, device="cpu"),
    }
    loaders["resumed"].set_size(8)
    for name in ("weighted", "resumed", "sampler", "torch"):
        next(iter(loaders[name]))
    loaders["resumed"].load_state_dict(loaders["resumed"].state_dict())
    for name, loader in loaders.items():
        write(f"loaders/{name}.pickle", stored := pickle.dumps(loader))
        with pickle.loads(stored) as copy:
            write_json(f"loaders/{name}.json", describe_loader(copy))
        loader.close()


def write_pickled_torch_views():
    import feedline.torch

    loader = made("labels", feedline.torch.Loader)
    write("loaders/torch_views.pickle", pickle.dumps((loader.dataset, loader.sampler)))


def write_pickled_keras_loader():
    """The loader of a data set that `fit` has read ahead of, and its state once unpickled."""
    import keras

    from feedline.tensorflow import LoaderState, dataset

    data = made("labels", dataset, output=("label", "label"))

    def save(step, logs):
        if step == 1:
            write("loaders/keras.pickle", pickle.dumps(data.loader))

    model = keras.Sequential([keras.Input(()), keras.layers.Reshape((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    saver = keras.callbacks.LambdaCallback(on_train_batch_end=save)
    model.fit(data.prefetch(2), callbacks=[LoaderState(data), saver], shuffle=False, verbose=0)
    with data.loader, pickle.loads(Path("loaders/keras.pickle").read_bytes()) as copy:
        write_json("loaders/keras.json", copy.state_dict())


def record(folder):
    folder.mkdir()
    os.chdir(folder)
    write_data()
    write_recipes()
    write("server.toml", SERVER_TOML)
    subprocess.run([*FEEDLINE, "keygen", "keys"], check=True)
    write("keys/README", KEYS_NOTICE)
    subprocess.run([*FEEDLINE, "pack", PHOTOS, "shards", "--shard-size", "8KB"], check=True)
    frames = {
        type(each).__name__: [part.hex() for part in framing.encode(each)] for each in MESSAGES
    }
    write_json("messages.json", frames)
    for engine in ("tuned", "dali"):
        with Server(".", "--engine", engine) as server:
            write_batches(engine, server.address)
    with Server(".") as server:
        write_states(server.address)
        write_pickled_batch(server.address)
    write_pickled_loaders()
    write_pickled_torch_views()
    write_pickled_keras_loader()
    modules = {name: interface.describe_module(name) for name in interface.public_modules()}
    write_json("modules.json", modules)
    write_json("commands.json", interface.describe_commands())
    write_json("reports.json", describe_reports("."))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
