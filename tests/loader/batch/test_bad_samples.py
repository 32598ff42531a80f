"""`on_error` through real servers."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from feedline import FeedlineWarning, Loader, SampleError, SourceError, presets, sources
from feedline._transport.shared_memory import SlotTable
from feedline_protocol import messages
from support.batches import fingerprints, ids_of
from support.images import encoded, picture
from support.servers import Server
from support.tfrecords import write_shard
from support.wire import Peer, fetch

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")

COUNT = 24
JPEGS = [encoded(picture(id, 70 + id, 100 - id)) for id in range(COUNT)]
PNG = encoded(picture(0), "PNG")


def overwrite(data, at, patch):
    return data[:at] + patch + data[at + len(patch) :]


BAD = {
    2: (b"", "empty"),
    3: (JPEGS[3][:-200], "truncated JPEG"),
    7: (None, "missing"),
    12: (b"<html>Not found</html>", "HTML page"),
    13: (PNG[:-900], "truncated PNG"),
    # These two have valid sizes, so it is the scan or DALI's decoder that fails.
    17: (overwrite(JPEGS[17], JPEGS[17].index(b"\xff\xc4") + 5, b"\xff" * 16), "damaged JPEG"),
    22: (overwrite(PNG, 300, bytes(200)), "damaged PNG"),
}


def write_list(folder, changes=None):
    """Each label is its sample's id."""
    folder.mkdir(exist_ok=True)
    for id, data in (dict(enumerate(JPEGS)) | (changes or {})).items():
        if data is not None:
            (folder / f"{id}.jpg").write_bytes(data)
    (folder / "list.txt").write_text("".join(f"{id}.jpg {id}\n" for id in range(COUNT)))
    return folder / "list.txt"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_list(tmp_path_factory.mktemp("clean"))


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return write_list(tmp_path_factory.mktemp("damaged"), {id: BAD[id][0] for id in BAD})


def training(source, **options):
    defaults = {"batch_size": 8, "size": 16, "last_batch": "partial"}
    return presets.imagenet_train(source, **defaults | options)


def epoch(recipe, server, **options):
    with Loader(recipe, server, **options) as loader:
        return list(loader)


def test_a_substitute_takes_the_bad_row_and_leaves_the_rest_alone(any_server, clean, damaged):
    with Loader(training(damaged), any_server) as loader, pytest.warns(FeedlineWarning) as caught:
        batches = list(loader)
    expected = fingerprints(epoch(training(clean), any_server))
    for want, got in zip(expected, fingerprints(batches), strict=True):
        assert got[0] not in BAD if want[0] in BAD else got == want
    for batch in batches:
        assert batch["label"].tolist() == batch.ids.tolist()
        assert batch.names == [f"{id}.jpg" for id in batch.ids]
    assert loader.stats()["bad_samples"] == len(BAD)
    for id, (_, reason) in BAD.items():
        (message,) = [str(each.message) for each in caught if f"'{id}.jpg'" in str(each.message)]
        assert message.startswith("Replaced")
        assert reason in message


def test_skipping_removes_rows_but_never_a_step(any_server, clean, damaged):
    whole = epoch(training(clean, batch_size=2, shuffle=False), any_server)
    recipe = training(damaged, batch_size=2, shuffle=False, on_error="skip")
    batches, masked = (epoch(recipe, any_server, keep_shapes=keep) for keep in (False, True))
    expected = [row for row in fingerprints(whole) if row[0] not in BAD]
    assert fingerprints(batches) == fingerprints(masked) == expected
    assert [len(batch["image"]) for batch in batches] == [2, 0, 2, 1, 2, 2, 0, 2, 1, 2, 2, 1]
    assert [len(batch["image"]) for batch in masked] == [2] * 12
    assert all(batch["label"].tolist() == batch.ids.tolist() for batch in batches)


def test_raising_names_the_sample_at_its_own_step(any_server, damaged):
    recipe = training(damaged, on_error="raise")
    for id, (_, reason) in BAD.items():
        with Loader(recipe, any_server, batch_sampler=[[0, 1], [4, id, 5]]) as loader:
            batches = iter(loader)
            assert next(batches).ids.tolist() == [0, 1]
            with pytest.raises(SampleError, match=rf"'{id}\.jpg'.*{reason}.*on_error"):
                next(batches)


def test_the_outcome_does_not_depend_on_crop_batch_size_or_engine(server, graph_server, damaged):
    outcomes = {
        tuple(ids_of(epoch(training(damaged, batch_size=rows, scale=scale), address, repeat=2)))
        for address in (server, graph_server)
        for rows, scale in [(1, (0.01, 0.02)), (5, (0.08, 1.0)), (24, (1.0, 1.0))]
    }
    (ids,) = outcomes
    assert len(ids) == 2 * COUNT
    assert not set(ids) & set(BAD)


def test_a_substitute_comes_from_the_same_split(server, clean, damaged):
    def ids(path):
        source = sources.ListFile(path, split=sources.Split("train", 0.5))
        return set(ids_of(epoch(training(source), server, repeat=4)))

    assert ids(clean) & set(BAD)
    assert ids(damaged) == ids(clean) - set(BAD)


def test_an_image_that_only_dali_refuses_is_not_a_bad_sample(any_server, tmp_path):
    bad_checksum = overwrite(PNG, len(PNG) - 16, bytes(4))
    whole, flawed = (
        fingerprints(epoch(training(path, batch_size=24, on_error="raise"), any_server))
        for path in (
            write_list(tmp_path / "whole", dict.fromkeys([1, 9, 20], PNG)),
            write_list(tmp_path / "flawed", dict.fromkeys([1, 9, 20], bad_checksum)),
        )
    )
    assert flawed == whole


def test_a_record_with_a_bad_checksum_is_a_bad_sample(any_server, clean, tmp_path):
    examples = [{"image": data, "label": [id]} for id, data in enumerate(JPEGS)]
    shard = write_shard(tmp_path / "data.tfrecord", examples)
    content = shard.read_bytes()
    shard.write_bytes(overwrite(content, content.index(JPEGS[5]) + 900, b"flaw"))
    expected = [row for row in fingerprints(epoch(training(clean), any_server)) if row[0] != 5]
    with pytest.warns(FeedlineWarning, match=r"data\.tfrecord#5.*checksum"):
        assert fingerprints(epoch(training(shard, on_error="skip"), any_server)) == expected
    replaced = epoch(training(shard), any_server)
    labels = np.concatenate([batch["label"] for batch in replaced]).tolist()
    assert labels == ids_of(replaced)
    assert len(labels) == COUNT
    assert 5 not in labels
    with pytest.raises(SampleError, match=r"data\.tfrecord#5.*checksum"):
        epoch(training(shard, on_error="raise"), any_server)


def test_replacing_a_single_sample_warns(server, damaged):
    with Loader(training(damaged), server) as loader, pytest.warns(FeedlineWarning, match="2.jpg"):
        assert loader.sample(2).ids not in BAD


@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.parametrize(("budget", "allowed"), [(None, 10), (0, 0), (3, 3), (0.25, 6)])
def test_the_budget_is_for_each_epoch(server, tmp_path, on_error, budget, allowed):
    def run(bad):
        path = write_list(tmp_path / str(bad), dict.fromkeys(range(bad), b""))
        return epoch(training(path, on_error=on_error, error_budget=budget), server, repeat=2)

    assert len(run(allowed)) == 6
    with pytest.raises(SampleError, match=f"over the budget of {allowed}.*error_budget"):
        run(allowed + 1)


def test_the_budget_of_a_large_data_set_is_one_in_a_hundred(server, tmp_path):
    write_list(tmp_path)
    paths = ["0.jpg", *["absent.jpg", "1.jpg"] * 1000]
    with pytest.raises(SampleError, match=r"21 samples.*budget of 20\."):
        epoch(training(sources.Items(paths, root=tmp_path), shuffle=False), server)


@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_a_run_whose_data_vanishes_stops(any_server, tmp_path, on_error):
    recipe = training(write_list(tmp_path / "data"), on_error=on_error, error_budget=1.0)
    with Loader(recipe, any_server, prefetch=0) as loader:
        batches = iter(loader)
        next(batches)
        shutil.rmtree(tmp_path / "data")
        with pytest.raises(SampleError, match=r"missing.*still there"):
            list(batches)


def test_data_with_no_good_sample_is_refused_at_the_start(server, tmp_path):
    path = write_list(tmp_path, dict.fromkeys(range(COUNT), b"words"))
    with pytest.raises(SourceError, match="None of 16 samples"):
        len(Loader(training(path), server))


def test_a_batch_allocates_once_however_often_the_decoder_fails(server, damaged):
    with Peer(server) as peer:
        welcome = peer.ask(messages.Hello(1))
        slots = SlotTable.attach(welcome.slot_socket, welcome.slot_token)
        peer.ask(messages.Open(2, training(damaged, size=64).to_dict()))
        reply = peer.ask(fetch([17, 0, 22, 17, 22]))
    slots.close()
    assert len(reply.bad) == 4
    assert reply.columns["image"].buffer.slot == 0


def dali_threads(process):
    """Counts only DALI's per-pipeline threads, since the read pool grows with machine load."""
    names = Path(f"/proc/{process.pid}/task").glob("*/comm")
    return sum("DALI" in name.read_text() for name in names)


@pytest.mark.parametrize("engine", ["tuned", "dali"])
def test_a_thousand_failures_leak_nothing(damaged, engine):
    # 22 breaks a DALI pipeline, which has to be built again for its substitute.
    steps = [[0, 2, 3, 7, 12, 13] * 6, [17], [22], [22]] * 3
    (damaged.parent / "good.png").write_bytes(PNG)
    paths = [f"{id}.jpg" for id in range(COUNT)] + ["good.png"] * 1000
    recipe = training(sources.Items(paths, root=damaged.parent))
    with (
        Server("/", "--engine", engine, "--threads", 1) as running,
        Loader(recipe, running.address, batch_sampler=steps, prefetch=0) as loader,
    ):
        process = psutil.Process(running.process.pid)

        def fail(times):
            goal = loader.stats()["bad_samples"] + times
            while loader.stats()["bad_samples"] < goal:
                assert sum(1 for _ in loader) == len(steps)

        fail(90)
        memory, files, threads = process.memory_info().rss, process.num_fds(), dali_threads(process)
        fail(1000)
        assert process.memory_info().rss - memory < 16 << 20
        assert process.num_fds() <= files
        assert 0 < dali_threads(process) <= threads
        assert "Traceback" not in running.log()
