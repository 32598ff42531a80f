import copy
import multiprocessing
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import feedline
from feedline import Loader, presets, sources
from support.batches import fingerprints, ids_of, labels_only
from support.servers import Server, eventually
from support.tfrecords import write_shard


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=4, size=64)


def test_a_batch_keeps_its_rows_together(photos, server):
    with Loader(presets.imagenet_train(photos, batch_size=5, size=(32, 48)), server) as loader:
        assert (len(loader), loader.num_samples) == (4, 24)
        assert loader.classes == ["class0", "class1", "class2"]
        for batch in loader:
            assert list(batch) == ["image", "label"]
            assert (batch["image"].shape, batch["image"].dtype) == ((5, 3, 32, 48), np.float32)
            assert batch["label"].dtype == batch.ids.dtype == np.int64
            assert batch["label"].tolist() == (batch.ids // 8).tolist()
            assert batch.names == [f"class{id // 8}/{id:04}.jpg" for id in batch.ids]
    assert "image: float32 (5, 3, 32, 48)" in repr(batch)


def test_the_same_seed_gives_the_same_bytes_however_they_are_fetched(recipe, server):
    def run(address=server, batch_size=4, world_size=1, **options):
        rows = []
        for rank in range(world_size):
            sized = recipe.replace(batch_size=batch_size)
            with Loader(sized, address, rank=rank, world_size=world_size, **options) as loader:
                rows += fingerprints(loader) + fingerprints(loader)
        return sorted(rows)

    expected = run()
    assert len(set(expected)) == 48
    assert run(batch_size=24) == run(batch_size=1) == expected
    assert run(batch_size=2, world_size=3) == run(shared_memory=False) == expected
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("/", "--threads", 5, bind=f"ipc://{folder}/s") as other,
    ):
        assert run(other.address, batch_size=12) == expected


def test_the_dali_engine_is_as_repeatable(recipe, graph_server):
    runs = [fingerprints(Loader(recipe.replace(batch_size=n), graph_server)) for n in (3, 24)]
    assert runs[0] == runs[1]


def test_folders_lists_and_shards_give_the_same_batches(recipe, photos, server, tmp_path):
    rows = [(path, id // 8) for id, path in enumerate(sorted(photos.glob("*/*.jpg")))]
    (tmp_path / "a.csv").write_text("".join(f"{path},{label}\n" for path, label in rows))
    (tmp_path / "a.txt").write_text("".join(f"{path} {label}\n" for path, label in rows))
    for name, keys in [("a", ("image/encoded", "image/class/label")), ("b", ("jpeg", "y"))]:
        records = [dict(zip(keys, (p.read_bytes(), [y]), strict=True)) for p, y in rows]
        write_shard(tmp_path / f"{name}.tfrecord", records)
    named = sources.TFRecord(tmp_path / "b.tfrecord", image_key="jpeg", label_key="y")
    expected = list(Loader(recipe, server))
    for source in [tmp_path / "a.csv", tmp_path / "a.txt", tmp_path / "a.tfrecord", named]:
        batches = list(Loader(presets.imagenet_train(source, batch_size=4, size=64), server))
        for field in ("image", "label"):
            assert fingerprints(batches, field) == fingerprints(expected, field)
        assert batches[0]["label"].shape == (4,)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_kept_batches_stay_valid_writable_and_aligned(recipe, server, shared_memory):
    # More requests than there are slots, even though a request is for up to four batches.
    with Loader(recipe, server, repeat=48, shared_memory=shared_memory) as loader:
        kept, copies = zip(*((batch, batch["image"].copy()) for batch in loader), strict=True)
        transports = set(loader.stats()["batches_by_transport"])
    assert transports == ({"shared memory", "frames"} if shared_memory else {"frames"})
    for batch, expected in zip(kept, copies, strict=True):
        assert np.array_equal(batch["image"], expected)
        assert all(array.ctypes.data % 64 == 0 for array in batch.values())
        batch["image"][...] = batch["label"][...] = 0


@pytest.mark.parametrize(("prefetch", "batches_per_slot"), [(3, 1), (None, 4)])
def test_a_slice_keeps_its_slot_and_dropped_batches_free_theirs(
    recipe, server, prefetch, batches_per_slot
):
    with Loader(recipe, server, repeat=20, prefetch=prefetch) as loader:
        batches = iter(loader)
        corner = next(batches)["image"][1, :, :2]
        expected = corner.copy()
        addresses = {batch["image"].ctypes.data for batch in batches}
        assert loader.stats()["batches_by_transport"] == {"shared memory": 120}
    assert np.array_equal(corner, expected)
    assert len(addresses) < 12 * batches_per_slot


def test_unused_slots_are_given_back(recipe, photos):
    with Server(photos, "--client-timeout", 3) as own, Loader(recipe, own.address) as loader:
        # Enough that the prefetched batches, which stay, take well under a third of the slots.
        kept = [batch for _ in range(10) for batch in loader]
        peak = own.status()["shared_memory_bytes"]
        del kept
        eventually(lambda: own.status()["shared_memory_bytes"] < peak / 3)
        assert len(fingerprints(loader)) == 24


def test_every_pass_is_a_new_epoch_fixed_at_the_first_next(photos, server):
    recipe = labels_only(photos, 20, batch_size=4, shuffle=True)
    loader = Loader(recipe, server)
    epochs = [ids_of(loader) for _ in range(4)]
    assert len(set(map(tuple, epochs))) == 4
    batches = iter(loader)
    loader.set_epoch(1)
    assert ids_of(batches) == epochs[1]
    iter(loader)
    assert next(iter(loader)).ids.tolist() == epochs[2][:4]
    assert ids_of(loader) == epochs[3]
    assert ids_of(Loader(recipe, server, start_epoch=1, repeat=2)) == epochs[1] + epochs[2]


def test_two_iterators_do_not_disturb_each_other(photos, server):
    loader = Loader(labels_only(photos, 12, batch_size=4, shuffle=True), server)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert sorted(ids_of(first)) == sorted(ids_of(second)) == list(range(12))


def test_pad_fills_batches_and_marks_the_real_rows(photos, server):
    recipe = labels_only(photos, 3, batch_size=2, last_batch="pad")
    batches = [list(Loader(recipe, server, rank=rank, world_size=3)) for rank in range(3)]
    assert [batch.mask.tolist() for (batch,) in batches] == [[1, 1], [1, 0], [0, 0]]


def test_a_later_change_of_rank_is_an_error(recipe, server, monkeypatch):
    loader = Loader(recipe, server)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == 3
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(feedline.StateError, match="first used as"):
        next(iter(loader))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_or_copied_loader_works_and_leaves_the_original_alone(recipe, server):
    expected = fingerprints(Loader(recipe, server, repeat=2))
    loader = Loader(recipe, server)
    batches = iter(loader)
    first = next(batches)
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(fingerprints(loader)) or loader.close())
    child.start()
    assert results.get() == fingerprints(copy.deepcopy(loader)) == expected[24:]
    child.join()
    assert fingerprints([first, *batches]) == expected[:24]


def test_each_common_mistake_gives_one_clear_message(server, tmp_path):
    (tmp_path / "empty").mkdir()
    write_shard(tmp_path / "a.tfrecord", [{"pixels": b"x", "target": [1]}])
    for source, message in [
        (tmp_path / "nowhere", "nowhere"),
        (tmp_path / "empty", "empty"),
        (sources.TFRecord(tmp_path / "a.tfrecord", image_key="img"), r"(?s)img.*pixels.*target"),
    ]:
        with pytest.raises(feedline.SourceError, match=message):
            len(Loader(presets.imagenet_eval(source, batch_size=1), server))


def test_an_unreachable_server_is_named(recipe, tmp_path):
    with pytest.raises(feedline.ServerUnavailableError, match=r"nobody.*feedline serve"):
        len(Loader(recipe, "ipc:///tmp/feedline-test-nobody", timeout=0.3))
    with pytest.raises(feedline.RecipeError, match="tcp://HOST:PORT"):
        Loader(recipe, "localhost:5600")


def test_the_server_can_come_from_the_environment(recipe, server, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SERVER", server)
    loader = Loader(recipe)
    next(iter(loader))
    assert loader.stats()["batches_by_server"] == {server: 1}


def test_importing_feedline_loads_only_its_three_dependencies():
    program = """
import sys
before = set(sys.modules)
import feedline
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"nvidia", "torch", "tensorflow", "PIL", "typer", "rich", "feedline_loader"}
    assert {"numpy", "zmq", "msgspec"} <= set(loaded)
    assert not heavy & set(loaded)
