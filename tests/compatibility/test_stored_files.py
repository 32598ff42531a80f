"""What users stored with a release opens whole: recipes, states, keys, settings and shards."""

import dataclasses
import json
import pickle
import re
import subprocess

import numpy as np
import pytest

from compatibility.recipes import PHOTOS, RECIPES, describe_loader
from compatibility.releases import read_json
from feedline import AccessError, Field, Loader, Recipe, named_recipe, ops, sources
from feedline_protocol import framing, messages
from support.batches import ids_of
from support.servers import FEEDLINE, Server

READERS = {"toml": Recipe.from_toml, "json": Recipe.from_json, "pickle": pickle.loads}


def stored_recipe(release, name, form):
    if form == "code":
        return RECIPES[name]
    return READERS[form]((release / "recipes" / f"{name}.{form}").read_bytes())


@pytest.fixture(scope="module")
def address(release):
    with Server(release) as server:
        yield server.address


@pytest.fixture(scope="module")
def configured(release):
    with Server(release, "--config", release / "server.toml") as server:
        yield server.address


@pytest.mark.parametrize("form", READERS)
def test_recipes_open(release, form):
    for path in sorted(release.glob("recipes/*.json")):
        assert stored_recipe(release, path.stem, form) == RECIPES[path.stem]


def test_the_stored_recipes_use_every_preset_source_and_op(release):
    modules = read_json(release / "modules.json")
    paths = list(release.glob("recipes/*.json"))
    presets = {name for name, each in modules["feedline.presets"].items() if "parameters" in each}
    assert presets <= {path.stem for path in paths}
    used = re.findall(r'"(op|type)": "(\w+)"', "".join(path.read_text() for path in paths))
    parts = [*modules["feedline.ops"].values(), *modules["feedline.sources"].values()]
    assert {part["tag"] for part in parts if part.get("tag")} == set(map("=".join, used))


@pytest.mark.parametrize("form", ["code", *READERS])
def test_states_resume_with_the_remaining_samples(release, address, form):
    runs = read_json(release / "states.json")
    for name in [name for name, run in runs.items() if run["pickled"] == (form == "pickle")]:
        run = runs[name]
        recipe = stored_recipe(release, run["recipe"], form)
        with Loader(recipe, address, **run["options"]) as loader:
            loader.load_state_dict(run["state"])
            rest = list(loader)
            assert ids_of(rest) == run["remaining"], name
            assert ids_of(loader) == run["next_epoch"], name
        for field, shape in run["shapes"].items():
            assert list(rest[0][field].shape) == shape, name


def test_a_state_of_two_ranks_resumes_on_one(release, address):
    runs = [read_json(release / "states.json")[f"rank {rank} of 2"] for rank in range(2)]
    with Loader(RECIPES[runs[0]["recipe"]], address) as loader:
        loader.load_state_dict(runs[0]["state"])
        assert sorted(ids_of(loader)) == sorted(runs[0]["remaining"] + runs[1]["remaining"])


def test_a_pickled_batch_opens(release, address):
    stored = pickle.loads((release / "batch.pickle").read_bytes())
    with Loader(RECIPES["imagenet_eval"], address) as loader:
        fresh = next(iter(loader))
    assert (stored.names, stored["label"].tolist()) == (fresh.names, fresh["label"].tolist())
    assert stored["image"].shape == fresh["image"].shape
    assert stored._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name",
    [
        *("unused", "weighted", "resumed", "sampler", "batch_sampler"),
        pytest.param("torch", marks=pytest.mark.slow),
    ],
)
def test_a_pickled_loader_goes_on_from_its_position(release, address, name):
    stored = pickle.loads((release / "loaders" / f"{name}.pickle").read_bytes())
    assert stored._options.server_options == {"device": "cpu"}
    # Starting a private server for each loader would take too long.
    stored._options = dataclasses.replace(stored._options, addresses=(address,))
    with pickle.loads(pickle.dumps(stored)) as loader:
        assert describe_loader(loader) == read_json(release / "loaders" / f"{name}.json")


@pytest.mark.slow
def test_a_pickled_torch_dataset_and_sampler_open(release, address):
    dataset, sampler = pickle.loads((release / "loaders" / "torch_views.pickle").read_bytes())
    with dataset._loader as loader:
        loader._options = dataclasses.replace(loader._options, addresses=(address,))
        assert (len(dataset), len(sampler), dataset[11]["label"]) == (12, 12, 1)


@pytest.mark.slow
def test_a_loader_pickled_during_fit_has_the_state_of_its_release(release, address):
    with pickle.loads((release / "loaders" / "keras.pickle").read_bytes()) as loader:
        loader._options = dataclasses.replace(loader._options, addresses=(address,))
        state, expected = loader.state_dict(), read_json(release / "loaders" / "keras.json")
        assert (state["epoch"], state["used"]) == (expected["epoch"], expected["used"])
        assert len(list(loader)) == 6


def test_keys_make_an_encrypted_connection(release, configured):
    key = release / "keys" / "client.key"
    with Loader("labels", configured, key=key, shared_memory=False) as loader:
        assert [int(sample["label"]) for sample in loader] == [0] * 6 + [1] * 6
    with pytest.raises(AccessError):
        named_recipe("labels", configured, timeout=10)


def test_the_servers_toml_sets_options_and_names_recipes(release, configured):
    key = release / "keys" / "client.key"
    for name in ("imagenet_train", "simclr"):
        assert named_recipe(name, configured, key=key) == RECIPES[name]
    command = [*FEEDLINE, "status", "--json", "--server", configured, "--key", key]
    (status,) = json.loads(subprocess.check_output(command))["servers"]
    assert (status["threads"], status["cache"]["capacity"]) == (3, 8 * 2**20)


def test_packed_shards_hold_their_files_labels_and_classes(release, address):
    fields = [Field("image"), Field("label"), Field("name", [ops.Text()], "image/filename")]
    with Loader(Recipe(sources.Auto("shards"), fields, batch_size=12), address) as loader:
        assert (loader.classes, loader.num_classes) == (["cat", "dog"], 2)
        (batch,) = loader
    photos = sorted((release / PHOTOS).glob("*/*"))
    assert batch["name"] == [f"{path.parent.name}/{path.name}" for path in photos]
    assert list(map(bytes, batch["image"])) == [path.read_bytes() for path in photos]
    assert np.ravel(batch["label"]).tolist() == [0] * 6 + [1] * 6


def test_wire_messages_are_read_and_written_as_before(release):
    for name, stored in read_json(release / "messages.json").items():
        frames, kind = list(map(bytes.fromhex, stored)), getattr(messages, name)
        is_request = issubclass(kind, messages.Request)
        message = (framing.decode_request if is_request else framing.decode_reply)(frames)
        assert type(message) is kind
        assert framing.encode(message) == frames, name
