"""docs/protocol.md is enough to write a client that agrees with Feedline's own."""

import json
import re
from contextlib import closing
from typing import get_args

import numpy as np
import pytest

from feedline import Field, Loader, Recipe, ops, presets, sources
from feedline_protocol import messages
from feedline_protocol.edits import Edit
from feedline_protocol.finishing import Finishing
from support.batches import labels_only
from support.shared import REPOSITORY

from . import page_client
from .page_client import Client, Refused

PAGE = (REPOSITORY / "docs/protocol.md").read_text()


def test_the_page_names_every_message_and_field():
    tagged = (*get_args(messages.Request | messages.Reply), *get_args(messages.WireColumn))
    parts = (messages.DatasetInfo, messages.FieldSpec, messages.BadSample, Finishing)
    tagged, parts = (*tagged, *get_args(Edit)), (*parts, messages.EditedField)
    words = {kind.__struct_config__.tag for kind in tagged}
    words |= {name for kind in (*tagged, *parts) for name in kind.__struct_fields__}
    assert {word for word in words if f"`{word}`" not in PAGE} == set()


def test_the_pages_test_vectors_are_right():
    key = page_client.key_of("order", 0, 0)
    first = ", ".join(str(page_client.permute(x, 1000, key)) for x in range(5))
    for value in (key, page_client.mix(0, 0), first):
        assert f"| `{value}` |" in PAGE


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("compact", [False, True])
def test_the_pages_recipe_gives_the_presets_batches(any_server, photos, shared_memory, compact):
    recipe = json.loads(re.search(r"```json(.*?)```", PAGE, re.DOTALL)[1]) | {"batch_size": 6}
    recipe["source"]["path"] = photos.name
    with (
        closing(Client(any_server, recipe, str(photos.parent), shared_memory)) as client,
        Loader(presets.imagenet_train(photos, batch_size=6), any_server) as loader,
    ):
        steps = page_client.steps(recipe, client.opened["dataset"]["source_count"], epochs=1)
        for rows, batch in zip(steps, loader, strict=True):
            reply, columns = client.fetch(rows, compact)
            assert bool(reply.get("compact")) == compact
            assert np.frombuffer(reply["ids"], "<i8").tolist() == batch.ids.tolist()
            assert [name.decode() for name in reply["names"]] == batch.names
            for name in batch:
                np.testing.assert_array_equal(columns[name], batch[name], strict=True)
        assert len(client.slots) == shared_memory


@pytest.mark.parametrize("last_batch", ["drop", "pad", "partial", "wrap"])
@pytest.mark.parametrize(
    ("count", "part", "shuffle"),
    [(13, None, True), (17, None, False), (150, "train", True), (101, "test", False)],
)
def test_the_pages_order_is_the_loaders(server, photos, last_batch, count, part, shuffle):
    recipe = labels_only(photos, count, batch_size=4, seed=5, shuffle=shuffle)
    split = part and sources.Split(part, 0.3, seed=2)
    source = sources.Items(recipe.source.paths, recipe.source.labels, split=split)
    recipe = recipe.replace(source=source, last_batch=last_batch)
    for rank in range(3):
        steps = page_client.steps(json.loads(recipe.to_json()), count, 2, rank, 3)
        with Loader(recipe, server, rank=rank, world_size=3, repeat=2) as loader:
            assert [[id for *_, id in rows] for rows in steps] == [b.ids.tolist() for b in loader]


def test_ragged_and_text_columns_bad_rows_and_a_lost_session(server, photos):
    path = next(photos.glob("*/*.jpg"))
    fields = [Field("image", [ops.Decode(), ops.Ragged()]), Field("path")]
    paths = [*sorted(photos.glob("*/*.jpg"))[:2], path.with_name("absent.jpg")]
    recipe = Recipe(sources.Items(paths), fields, batch_size=3, on_error="replace")
    with Loader(recipe, server) as loader, pytest.warns(UserWarning, match="absent"):
        (batch,) = loader
    with closing(Client(server, recipe.to_dict())) as client:
        client.send("close")
        reply, columns = client.fetch([(0, at, at) for at in range(3)])
        assert [(bad["row"], bad["id"]) for bad in reply["bad"]] == [(2, 2)]
        assert columns["path"] == batch["path"]
        for ours, theirs in zip(columns["image"], batch["image"], strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        with pytest.raises(Refused, match="ProtocolError"):
            client.fetch([(0, 0, 3)])
